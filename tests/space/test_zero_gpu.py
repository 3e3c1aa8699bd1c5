import base64
import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import eventually
from tests.space.platform import zero_gpu
from zerostream.workloads.video import mp4

gradio_client = pytest.importorskip("gradio_client")
AppError = gradio_client.exceptions.AppError


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    settings = {"ZEROSTREAM_MODELS": "speech=seeded-tiny,text=seeded-tiny", "ZEROSTREAM_COMPILE": "aoti"}
    settings["ZEROSTREAM_PACKAGES"] = str(tmp_path_factory.mktemp("packages"))  # holds only what start-up builds
    with zero_gpu(tmp_path_factory.mktemp("space"), on_gpu=False, **settings) as running:
        yield running


@pytest.fixture
def scheduler(space):
    space[1].idle, space[1].refusal = True, None
    return space[1]


@pytest.fixture
def connect(space, tmp_path):
    return lambda: gradio_client.Client(space[0], verbose=False, download_files=tmp_path)


@pytest.fixture
def speak(connect, scheduler):
    def speak(client=None, **given):
        given = {"seed": 1, "max_frames": 4, "use": "aoti", **given}
        path, receipt = (client or connect()).predict("Hello there.", **given, api_name="/speech")
        return Path(path).read_bytes(), receipt

    return speak


def test_a_cold_worker_compiles_nothing_and_a_warm_one_sets_up_nothing(speak, scheduler):
    scheduler.idle, workers = False, len(scheduler.workers)
    sound, cold = speak()
    scheduler.idle = True
    again, warm = speak()
    assert len(scheduler.workers) == workers + 1
    assert (sound, cold["engaged"], cold["skipped"]) == (again, cold["requested"], {})
    assert {"upload", "load"} <= set(cold["setup"])
    assert "compile" not in cold["setup"]
    assert (warm["setup"], warm["engaged"]) == ({}, cold["engaged"])


def test_a_speech_request_uploads_no_other_model(speak, connect, scheduler):
    scheduler.idle = False
    speak()
    scheduler.idle = True
    assert "upload" in connect().predict("Hi", max_tokens=2, use="none", api_name="/text")[1]["setup"]


def test_a_package_that_start_up_did_not_build_is_skipped_not_compiled(connect, scheduler):
    receipt = connect().predict("Hi", max_tokens=3, use="aoti,fp8", api_name="/text")[1]
    assert (receipt["engaged"], list(receipt["skipped"])) == (["fp8"], ["aoti"])
    assert "compile" not in receipt["setup"]


def test_cold_workers_get_different_seeds(speak, scheduler):
    scheduler.idle = False
    assert len({speak(seed=None, use="none", max_frames=1)[1]["seed"] for _ in range(2)}) == 2


def test_the_duration_follows_the_request_and_a_default_one_fits_the_quota_several_times(connect, scheduler):
    def asked(*args, **given):
        scheduler.refusal = (503, {})
        with pytest.raises(AppError):
            client.predict(*args, **given)
        return int(scheduler.received("/schedule")[-1].parameters["durationSeconds"])

    client, sentence = connect(), "Hello! You are hearing this sentence while the rest of it is still being made."
    usual = asked(sentence, api_name="/speech")
    assert asked("Hi.", api_name="/speech") < usual < asked(sentence, use="none", api_name="/speech")
    assert max(usual, asked(sentence, api_name="/text")) <= 120 / 4
    assert max(asked(sentence, api_name=name) for name in ("/compare_speech", "/ablate_text")) <= 120 / 2


def test_cancelling_releases_the_gpu_within_two_chunks_and_keeps_the_worker(speak, connect, scheduler):
    sound, _ = speak()
    workers, since = len(scheduler.workers), len(scheduler.calls)
    job = connect().submit("Hello there. " * 20, seed=2, use="none", api_name="/speech_stream")
    eventually(lambda: any(message.get("steps", 0) >= 15 for message in job.outputs()))
    job.cancel()
    eventually(lambda: scheduler.received("/release", since))
    (granted,), (released,) = scheduler.received("/schedule", since), scheduler.received("/release", since)
    last = [message for message in job.outputs() if message["type"] == "chunk"][-1]
    # Counted in frames at this run's own pace, so that it holds on any machine. A chunk is 16 frames by now.
    frames_held = (released.time - granted.time) * 1e3 / (last["elapsed_ms"] / last["steps"])
    assert frames_held < 15 + 2 * 16
    assert released.parameters["fail"].lower() == "false"
    assert (speak()[0], len(scheduler.workers)) == (sound, workers)


def test_bad_input_never_reaches_the_scheduler(speak, scheduler):
    since = len(scheduler.calls)
    with pytest.raises(AppError, match="Unknown speaker"):
        speak(speaker="nobody")
    assert scheduler.calls[since:] == []


@pytest.mark.parametrize(
    ("refusal", "words"), [((429, {"left": 10, "wait": 3600}), "reached its GPU limit|quota"), ((503, {}), "No GPU")]
)
def test_a_refusal_reads_clearly(speak, scheduler, refusal, words):
    scheduler.refusal = refusal
    with pytest.raises(AppError, match=words):
        speak()


def test_a_killed_worker_costs_one_request(speak, connect, scheduler):
    sound, _ = speak()
    job = connect().submit("Hello there. " * 20, seed=2, use="none", api_name="/speech_stream")
    eventually(lambda: any(message["type"] == "chunk" for message in job.outputs()))
    os.kill(scheduler.workers[-1], signal.SIGKILL)
    with pytest.raises(AppError, match="GPU task aborted"):
        job.result()
    assert speak()[0] == sound


def test_eight_clients_at_once_each_get_their_solo_result(speak, connect):
    clients = [connect() for _ in range(8)]
    solo = [speak(clients[0], seed=seed)[0] for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda seed: speak(clients[seed], seed=seed)[0], range(8)))
    assert len(set(solo)) == 8
    assert together == solo


@pytest.mark.browser
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_streams_on_the_visitors_token_stops_with_a_receipt_and_shows_a_spent_quota(space, scheduler, speak):
    from tests.frontends.page.driving import box, chromium, click, downloaded, expect, part, run, visiting

    since, text = len(scheduler.calls), "Hello there."
    with chromium() as browser, visiting(browser, space[0]) as page:
        # The hub's page hands the token to Gradio's client, which sends it with queued events alone.
        page.route(
            "**/queue/join*", lambda route: route.continue_(headers={**route.request.headers, "x-ip-token": "a.e30.c"})
        )
        box(page, "Text").fill(text)
        click(page, "Speak")
        expect(part(page, "download")).to_be_visible()
        run(page, "Stop", "Stopped.")
        receipt = json.loads(page.locator("#speech-receipt pre").text_content())
        (granted,), (released,) = scheduler.received("/schedule", since), scheduler.received("/release", since)
        assert (granted.parameters["token"], released.parameters["fail"].lower()) == ("a.e30.c", "false")
        assert receipt["stop_reason"] == "cancelled"
        sound = downloaded(page, "Download WAV")
        assert sound == speak(seed=receipt["seed"], max_frames=receipt["steps"], use=",".join(receipt["requested"]))[0]

        scheduler.refusal = (429, {"left": 10, "wait": 3600})
        run(page, "Speak", "Failed.")
        expect(part(page, "alert")).to_contain_text(re.compile("GPU limit|quota"))
        assert downloaded(page, "Download WAV") == sound


@pytest.mark.gpu
def test_on_a_gpu_the_forked_worker_captures_graphs_and_replays_them_on_its_next_request(tmp_path):
    with zero_gpu(tmp_path, on_gpu=True, ZEROSTREAM_MODELS="speech=seeded") as (url, scheduler):
        client, replies = gradio_client.Client(url, verbose=False, download_files=tmp_path), []
        for scheduler.idle in (False, True):
            replies.append(client.predict("Hello there.", seed=1, max_frames=4, use="all", api_name="/speech"))
    (first, cold), (second, warm) = replies
    assert len(scheduler.workers) == 2  # the start-up call's, and one for both requests
    assert Path(first).read_bytes() == Path(second).read_bytes()
    assert ("capture" in cold["setup"], "compile" in cold["setup"], warm["setup"]) == (True, False, {})
    assert (len(warm["engaged"]), warm["counters"]["predictor_graph"]) == (5, 4)


@pytest.mark.slow
def test_a_steered_video_equals_its_timeline_and_a_viewer_who_leaves_frees_the_gpu(tmp_path):
    settings = {"ZEROSTREAM_MODELS": "video=seeded-tiny", "ZEROSTREAM_COMPILE": "none"}
    with zero_gpu(tmp_path, on_gpu=False, **settings) as (url, scheduler):
        client = gradio_client.Client(url, verbose=False, download_files=tmp_path)

        def playing(blocks):
            job = client.submit("a river", blocks=blocks, live=True, use="none", api_name="/video_stream")
            eventually(lambda: any(message["type"] == "chunk" for message in job.outputs()))
            return job

        job = playing(8)
        client.predict(job.outputs()[0]["run"], "rain", api_name="/video_steer")
        receipt = job.result()["receipt"]
        assert receipt["timeline"].endswith(": rain")
        steered = mp4.whole(
            b"".join(base64.b64decode(each["mp4"]) for each in job.outputs() if each["type"] == "chunk")
        )
        given = {"blocks": 8, "seed": receipt["seed"], "use": "none", "api_name": "/video"}
        again, plain = (client.predict("a river", timeline=each, **given)[0] for each in (receipt["timeline"], ""))
        assert Path(plain).read_bytes() != steered == Path(again).read_bytes()

        since = len(scheduler.calls)
        playing(100).cancel()  # 75 s, if it ran on
        (released,) = eventually(lambda: scheduler.received("/release", since), 30)
        assert released.parameters["fail"].lower() == "false"
