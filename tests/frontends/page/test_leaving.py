"""No work goes on for a caller who has left. Each job here would run for over ten minutes."""

import gc
import os
import signal
import subprocess
import sys
import threading
import uuid

import pytest

from tests.frontends.page.driving import launched
from tests.helpers import ROOT, eventually

doubles = pytest.importorskip("benchmarks.doubles")
httpx = pytest.importorskip("httpx")
gradio_client = pytest.importorskip("gradio_client")

LONG = "The keeper counted the ships each night. " * 300
APP = """
from benchmarks.doubles import SpeechDouble
from zerostream.frontends import page
from zerostream.serving.catalogue import Catalogue
from zerostream.serving.service import Service

workloads = {"speech": SpeechDouble(1)}
page.launch(Catalogue(workloads), Service(workloads), mcp_server=False)
"""


@pytest.fixture(scope="module", params=["service", "function"])
def site(request):
    """As the app runs on its own GPU, and as it runs on ZeroGPU."""
    from zerostream.frontends.page import relay

    def function(job):
        return relay(running.service, job)

    with launched({"speech": doubles.SpeechDouble(1)}, function if request.param == "function" else None) as running:
        yield running


@pytest.mark.parametrize("endpoint", ["/speech", "/speech_stream", "/compare_speech"])
def test_cancelling_a_call_stops_its_job(site, client, endpoint):
    site.speech.pace.real_time = 0.1 if "compare" in endpoint else 1
    job = client.submit(LONG, api_name=endpoint)
    eventually(lambda: site.service.running and job.communicator.event_id)  # without it, the client cancels nothing
    job.cancel()
    eventually(lambda: not site.service.running)


def test_a_stream_cancelled_just_before_its_first_message_stops(site, client, monkeypatch):
    """Gradio keeps a generator only once it has yielded, so it never closes this one."""
    from zerostream.frontends.page import streaming

    as_messages, ready, cancelled = streaming.as_messages, threading.Event(), threading.Event()

    def held(*given):
        for message in as_messages(*given):
            ready.set()
            cancelled.wait(120)
            yield message

    monkeypatch.setattr(streaming, "as_messages", held)
    gc.disable()  # a collection would close it too, but an idle server has none
    try:
        job = client.submit(LONG, api_name="/speech_stream")
        eventually(lambda: ready.is_set() and job.communicator.event_id)
        (cancelling := threading.Thread(target=job.cancel)).start()  # whose reply may wait for the held thread
        eventually(lambda: not site.service.running, 30)
        cancelled.set()
        cancelling.join()
    finally:
        cancelled.set()
        gc.enable()


def test_dropping_the_connection_stops_the_job(site):
    session, api = uuid.uuid4().hex, f"{site.url}gradio_api"
    index = next(index for index, function in site.app.fns.items() if function.api_name == "speech")
    data = [
        LONG,
        *(
            each["parameter_default"]
            for each in site.app.get_api_info()["named_endpoints"]["/speech"]["parameters"][1:]
        ),
    ]
    httpx.post(f"{api}/queue/join", json={"data": data, "fn_index": index, "session_hash": session}, timeout=60)
    with httpx.stream("GET", f"{api}/queue/data?session_hash={session}", timeout=60):
        eventually(lambda: site.service.running)
    eventually(lambda: not site.service.running)

    with httpx.Client(timeout=60) as web:
        before = len(site.speech.pace.ended)
        with pytest.raises(httpx.ReadTimeout):
            web.post(f"{api}/run/speech", json={"data": data}, timeout=2)
    eventually(lambda: len(site.speech.pace.ended) > before and not site.service.running)


@pytest.mark.slow
def test_ctrl_c_in_the_middle_of_a_job_ends_the_app(tmp_path):
    settings = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", APP], cwd=ROOT, env=settings, stdout=subprocess.PIPE, text=True
    ) as app:
        try:
            url = next(line for line in app.stdout if "local URL" in line).split()[-1]
            client = gradio_client.Client(url, verbose=False, download_files=tmp_path)
            whole, stream = (client.submit(LONG, api_name=name) for name in ("/speech", "/speech_stream"))
            eventually(lambda: len(stream.outputs()) > 3)
            app.send_signal(signal.SIGINT)
            assert app.wait(60) == 0
        finally:
            app.kill()
    assert whole.outputs() == []
