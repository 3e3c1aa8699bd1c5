"""One caller never hurts another. How long the others wait is measured by `benchmarks.soak_http`."""

import asyncio
import json
import os
import random
import signal
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from benchmarks import trouble
from tests.frontends.http.running import HELLO, SHORT, running
from tests.helpers import eventually
from zerostream.core.errors import RequestError, RunError
from zerostream.core.parameters import describe
from zerostream.frontends.http.pool import Pool
from zerostream.serving import builder
from zerostream.serving.catalogue import load_catalogue
from zerostream.workloads.speech.audio import AudioChunk, wav

forks = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers are threads")
NUMBERS = [0, -0.0, -1, 0.5, 1, 5e-324, 1e-45, 1e-30, 3e38, 1e308, -1e308, 2**31, 2**53, 2**63, 2**64, 10**300, 10**400]
NUMBERS += [float("inf"), float("nan"), True, "1", [1], {}]
TEXTS = ["", " ", "\0", "\ud800", "\u202e\ufeff", "a" + "\u0301" * 5000, "x" * 200_000, "\n" * 5000, "🙂" * 300, "."]
TEXTS += ["<|im_end|>", "{{ 1 }}{0}%s", "../../etc/passwd", "a\r\nb: c", "[pause:1e999s]", "=", 1, ["a"], {"a": None}]


def test_a_number_of_400_digits_is_refused_and_the_streams_beside_it_go_on(server, solo):
    asks = [{"seed": seed, "max_frames": 12, "path": "batched"} for seed in range(3)]
    with ExitStack() as open_:
        streams = [open_.enter_context(server.endless(input=HELLO, **ask)) for ask in asks]
        assert trouble.long_number(server.http) == "400"
        assert [stream.read() for stream in streams] == [solo(HELLO, **ask) for ask in asks]


def test_a_flood_of_messages_is_refused_before_they_are_all_read(server):
    response = server.http.post(trouble.CHAT, content=b'{"messages":[' + b"{}," * 300_000 + b"no JSON")
    assert (response.status_code, "too many objects" in response.text) == (400, True)


def test_a_reader_who_stalls_loses_its_stream_and_its_connection(workloads):
    with running(workloads, stalled_seconds=0.2) as server:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        assert trouble.stalled_reader(server.http) == "hung up on"
        assert eventually(lambda: server.receipts)[0].stop_reason == "cancelled"


def test_others_are_served_while_a_package_is_built_and_a_failed_build_is_a_reason(server, solo, monkeypatch, tmp_path):
    begun, failed, replies = threading.Event(), threading.Event(), []

    def build(*_):
        begun.set()
        failed.wait(120)
        raise RunError("no compiler")

    monkeypatch.setattr(builder, "build", build)
    monkeypatch.setattr(server.api.service.store, "find", lambda *_: None)
    ask = {"use": "aoti,int8", "path": "single"}
    (caller := threading.Thread(target=lambda: replies.append(server.speak(**ask)))).start()
    assert begun.wait(120)
    assert (server.speak().content, replies) == (solo(HELLO, **SHORT), [])
    failed.set()
    caller.join()
    assert replies[0].content == solo(HELLO, use="int8", **SHORT)
    assert "no compiler" in server.receipts[-1].skipped["aoti"]


def spin(state, marker):
    marker.touch()
    while True:
        time.sleep(0.01)


def refuse(state):
    raise RequestError("No.")


def pid(state):
    return os.getpid()


@forks
def test_a_check_is_abandoned_with_its_caller_and_a_worker_that_dies_is_replaced(tmp_path):
    async def begun(name):
        task = asyncio.create_task(pool.run(spin, tmp_path / name))
        while not (tmp_path / name).exists():
            await asyncio.sleep(0.01)
        return task

    async def main():
        first, queued = await begun("first"), asyncio.create_task(pool.run(spin, tmp_path / "queued"))
        await asyncio.sleep(0)
        first.cancel(), queued.cancel()
        worker = await pool.run(pid)
        assert (worker != os.getpid(), (tmp_path / "queued").exists()) == (True, False)
        with pytest.raises(RequestError, match="No"):
            await pool.run(refuse)
        last = await begun("last")
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(RunError, match="has stopped"):
            await last
        assert await pool.run(pid) == os.getpid()

    (pool := Pool(dict, 1)).fork(1, pid)
    asyncio.run(asyncio.wait_for(main(), 120))


def extremes(workload, theirs):
    """(field, value) for the protocol's fields and the workload's own."""
    own = {each.name: NUMBERS if each.type in (int, float) else TEXTS for each in describe(workload.parameters)}
    return [(name, value) for name, values in {**own, "use": TEXTS, **theirs}.items() for value in values]


ROUTES = {
    "speech": (
        "/v1/audio/speech",
        {"input": "Hi.", "max_frames": 1, "response_format": "pcm"},
        {**dict.fromkeys(("input", "instructions", "voice", "response_format", "stream_format"), TEXTS)},
    ),
    "elevenlabs": (
        "/v1/text-to-speech/ryan/stream?output_format=pcm_24000",
        {"text": "Hi.", "max_frames": 1},
        {
            **dict.fromkeys(("text", "language_code", "model_id"), TEXTS),
            "voice_settings": [{"speed": each} for each in NUMBERS],
        },
    ),
    "text": (
        "/v1/chat/completions",
        {"messages": [{"content": "Hi"}], "max_tokens": 2},
        {
            "messages": [[{"role": role, "content": each}] for each in TEXTS for role in ("user", "system")],
            **dict.fromkeys(("stop", "model", "user", "tool_choice"), TEXTS),
            **dict.fromkeys(("max_completion_tokens", "n", "presence_penalty", "frequency_penalty"), NUMBERS),
        },
    ),
}


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.slow
def test_an_extreme_value_in_any_field_is_served_or_refused(server, workloads, name):
    route, usual, theirs = ROUTES[name]
    cases, chance, statuses = extremes(workloads.get(name, workloads["speech"]), theirs), random.Random(0), {}
    pairs = [chance.sample(cases, 2) for _ in range(40)]
    for given in [*([case] for case in cases if name != "elevenlabs" or case[0] in theirs), *pairs]:
        body = {**usual, "path": chance.choice(["single", "batched"]), **dict(given)}
        with server.http.stream(
            "POST", route, content=json.dumps({**body, "stream": True} if name == "text" else body)
        ) as response:
            first = next(response.iter_raw(), b"")
        status = 500 if b'data: {"error"' in first else response.status_code
        unknown_model = status == 404 and {"model", "model_id"} & dict(given).keys()
        statuses.setdefault(400 if unknown_model else status, []).append(f"{ascii(given)[:90]}: {first[:150]}")
    assert {status: found for status, found in statuses.items() if status not in (200, 400)} == {}
    assert min(len(statuses[200]), len(statuses[400])) > 5


def test_an_extreme_value_in_a_transcriptions_form_is_served_or_refused():
    fields = {
        **dict.fromkeys(("temperature", "seed", "track"), NUMBERS),
        **dict.fromkeys(("language", "prompt", "reference_text", "response_format", "stream", "use"), TEXTS),
    }
    file, statuses = {"file": ("a.wav", wav([AudioChunk(1, np.zeros(4800, np.float32), None)]))}, Counter()
    with running(load_catalogue({"transcription": "seeded-tiny"}).workloads) as server:
        for name, value in ((name, value) for name, values in fields.items() for value in values):
            form = {name: str(value).encode(errors="surrogatepass")}
            response = server.http.post("/v1/audio/transcriptions", data=form, files=file)
            assert response.status_code in (200, 400), (name, ascii(value)[:90], response.text)
            statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > 5
