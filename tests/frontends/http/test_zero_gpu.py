"""`/v1` in `app.py`, under the real `spaces` package, against the stand-in scheduler."""

import base64
import json
import socket

import httpx
import openai
import pytest

from tests.calls import spoken
from tests.frontends.http.running import HELLO, KEY, SHORT, Running, joined
from tests.helpers import eventually
from tests.space.platform import zero_gpu

pytestmark = pytest.mark.slow

TOKEN = f"e30.{base64.urlsafe_b64encode(json.dumps({'user': 'a visitor'}).encode()).decode()}.signature"
VISITOR = {"x-ip-token": TOKEN}
PLAIN = {**SHORT, "use": "none"}  # the app takes itself to have a GPU, and would choose its switches
ASK = {"model": "tts-1", "voice": "alloy", "input": HELLO, "response_format": "pcm", "extra_body": PLAIN}


@pytest.fixture(scope="module")
def _space(tmp_path_factory):
    settings = {
        "ZEROSTREAM_MODELS": "speech=seeded-tiny,text=seeded-tiny,transcription=seeded-tiny",
        "ZEROSTREAM_COMPILE": "none",
    }
    with zero_gpu(tmp_path_factory.mktemp("space"), on_gpu=False, ZEROSTREAM_API_KEY=KEY, **settings) as (
        url,
        scheduler,
    ):
        yield Running(url), scheduler


@pytest.fixture
def space(_space):
    _space[1].refusal = None
    _space[1].calls[:] = _space[1].received("/allow")
    return _space


def test_speech_and_chat_are_gpu_calls_under_the_callers_token(space, solo, solo_reply):
    server, scheduler = space
    ask = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "max_tokens": 4}
    sound = server.sdk.audio.speech.create(**ASK, extra_headers=VISITOR).content
    reply = (
        server.sdk.chat.completions.create(model="gpt-4o", **ask, extra_body={"use": "none"}).choices[0].message.content
    )
    assert (sound, reply) == (solo(HELLO, **SHORT), solo_reply(**ask)[0])
    assert [call.parameters.get("token") for call in scheduler.received("/schedule")] == [TOKEN, None]


def test_text_streams_in_to_the_forked_worker(space, solo):
    server, scheduler = space
    with server.talk("/v1/text-to-speech/ryan/multi-stream-input?output_format=pcm_24000", VISITOR) as talk:
        talk.send(context_id="a", text="Hello there ", use="none", seed=1, max_frames=16)
        messages = talk.until(lambda message: message.get("audio"))
        talk.send(context_id="a", text="you.", flush=True, close_context=True)
        messages += talk.until(lambda message: message.get("isFinal"))
    sound = joined(message.get("audio") for message in messages)
    assert sound == solo(iter(["Hello there you."]), speaker="ryan", seed=1, max_frames=16)
    assert scheduler.received("/schedule")[0].parameters["token"] == TOKEN


def test_a_caller_who_leaves_gives_the_gpu_back(space):
    server, scheduler = space
    with server.endless() as response:
        assert (response.status_code, scheduler.received("/release")) == (200, [])
    assert eventually(lambda: scheduler.received("/release"))[0].parameters["fail"].lower() == "false"


def test_a_refused_quota_is_a_429_that_the_sdk_does_not_retry(space):
    server, scheduler = space
    scheduler.refusal = (429, {"left": 10, "wait": 3600})
    with pytest.raises(openai.RateLimitError, match="exceeded your ZeroGPU quota") as caught:
        server.sdk.with_options(max_retries=2).audio.speech.create(**ASK, extra_headers=VISITOR)
    assert (caught.value.code, len(scheduler.received("/schedule"))) == ("insufficient_quota", 1)
    scheduler.refusal = (503, {})
    assert server.speak().status_code == 429


def test_bad_input_never_reaches_the_scheduler(space):
    server, scheduler = space
    assert (server.speak(language="elvish").status_code, scheduler.received("/schedule")) == (400, [])


def test_a_worker_keeps_no_connection_that_was_open_when_it_was_forked(space):
    server, scheduler = space
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60) as idle:
        idle.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert idle.recv(1000)
        scheduler.idle, workers = False, len(scheduler.workers)
        assert server.speak(use="none").status_code == 200
        scheduler.idle = True
        assert len(scheduler.workers) == workers + 1
        while idle.recv(1000):  # until the server closes it as idle, which a worker's copy would hide
            pass


def test_a_conversation_is_one_call_within_a_visitors_quota_and_leaving_ends_it(space):
    server, scheduler = space
    with server.talk("/v1/realtime?intent=conversation", VISITOR) as talk:
        talk.send(type="session.update", session={"max_output_tokens": 6, **PLAIN})
        assert (
            59 < talk.until(lambda event: "expires_at" in event.get("session", ()))[-1]["session"]["seconds_left"] <= 60
        )
        for name in ("name", "recall"):
            talk.send(type="input_audio_buffer.append", audio=base64.b64encode(spoken(0.5, name, 1)).decode())
            events = talk.until(lambda event: event["type"] in ("response.done", "error"))
            assert any(event["type"] == "response.output_audio.delta" for event in events), events
        assert scheduler.received("/release") == []
    assert eventually(lambda: scheduler.received("/release"), 20)[0].parameters["fail"].lower() == "false"
    (asked,) = scheduler.received("/schedule")
    assert (asked.parameters["token"], int(asked.parameters["durationSeconds"]) <= 120) == (TOKEN, True)
