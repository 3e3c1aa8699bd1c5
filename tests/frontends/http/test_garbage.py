"""A request is freed as it ends. What waited for the collector would go by the thousand, with every stream stopped."""

import base64
import gc

import pytest

from tests.calls import spoken
from tests.frontends.http.running import running
from tests.oracle.cases import FIXTURES
from zerostream.workloads.transcription import Transcription


@pytest.fixture(scope="module")
def server(workloads):
    with running({**workloads, "transcription": Transcription("seeded-tiny")}) as server:
        yield server


def leave(server):
    with server.endless(response_format="mp3") as response:
        next(response.iter_bytes())


def chat(server, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, **fields}
    server.http.post("/v1/chat/completions", json=body).raise_for_status()


def transcribe(server):
    files = {"file": (FIXTURES / "turns" / "yes.opus").read_bytes()}
    server.http.post("/v1/audio/transcriptions", files=files).raise_for_status()


def left_for_the_collector(work):
    """The classes of ours that are among it."""
    work()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        gc.collect()
        return {type(each).__name__ for each in gc.garbage if type(each).__module__.startswith("zerostream.")}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


REQUESTS = {
    "pcm": lambda server: server.speak(path="batched").raise_for_status(),
    "mp3": lambda server: server.speak(response_format="mp3", speed=1.5).raise_for_status(),
    "refused": lambda server: server.speak(speed=99),
    "left": leave,
    "chat": chat,
    "streamed chat": lambda server: chat(server, stream=True, path="batched"),
    "transcript": transcribe,
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_request_leaves_nothing_for_the_collector(server, kind):
    assert not left_for_the_collector(lambda: (REQUESTS[kind](server), server.settle()))


def test_nor_does_a_turn_of_a_call(server):
    def turn():
        talk.send(type="input_audio_buffer.append", audio=base64.b64encode(spoken(0.5, "name", 1)).decode())
        assert talk.until(lambda event: event["type"] == "response.done")[-1]["response"]["output"]

    with server.talk("/v1/realtime") as talk:
        listening = {"input": {"turn_detection": {"type": "server_vad"}}}
        talk.send(type="session.update", session={"max_output_tokens": 4, "max_frames": 3, "audio": listening})
        assert not left_for_the_collector(turn)
