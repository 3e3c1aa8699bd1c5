"""Conversations and transcription sessions on `/v1/realtime`."""

import base64
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from openai.types.realtime import ClientSecretCreateResponse, RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.calls import chat_server, spoken, trained_whisper
from tests.frontends.http.environment import clients_python
from tests.frontends.http.running import HELLO, KEY, SHORT, joined, running
from tests.frontends.http.test_sockets import item, of_type
from zerostream.frontends.http.realtime import route
from zerostream.frontends.http.realtime.socket import EventSocket
from zerostream.media.encoders import AudioEncoder
from zerostream.pipelines.conversation.thinking import ChatServer
from zerostream.workloads.transcription import smart_turn

REALTIME, DONE = "/v1/realtime?model=gpt-realtime", of_type("response.done")
EVENT = TypeAdapter(RealtimeServerEvent)


@pytest.fixture(scope="module")
def _assistant(workloads):
    with chat_server() as chat:
        served = {**workloads, "transcription": trained_whisper()}
        with running(served, chat_server=ChatServer(chat.url, silent_seconds=300), max_calls=2) as server:
            server.chat = chat
            yield server


@pytest.fixture
def server(_assistant, monkeypatch, tmp_path):
    """Every event that it sends must be valid for the SDK. Smart Turn's weights are not to be had."""
    emit, _assistant.sent = EventSocket.emit, []

    async def recorded(socket, kind, **content):
        _assistant.sent.append({"type": kind, "event_id": "event", **json.loads(json.dumps(content))})
        await emit(socket, kind, **content)

    monkeypatch.setattr(EventSocket, "emit", recorded)
    monkeypatch.setenv(smart_turn.SETTING, str(tmp_path))
    _assistant.chat.bodies.clear()
    yield _assistant
    _assistant.settle()
    for event in _assistant.sent:
        assert EVENT.validate_python(event).type == event["type"]


def say(talk, audio):
    talk.send(type="input_audio_buffer.append", audio=base64.b64encode(audio).decode())


def kinds(events):
    """Each once, in the order of their first coming."""
    return list(dict.fromkeys(event["type"] for event in events))


def test_a_spoken_turn_has_the_protocols_events_in_order_and_the_python_apis_sound(server, solo):
    with server.talk(REALTIME) as talk:
        talk.send(type="session.update", session={"audio": {"input": {"turn_detection": {"type": "semantic_vad"}}}})
        talk.send(type="session.update", session={"instructions": "Be brief.", **SHORT})
        say(talk, spoken(0.5, "recall", 1))
        events = talk.until(DONE)
    session, transcription = events[2]["session"], "conversation.item.input_audio_transcription"
    assert (session["audio"]["input"]["turn_detection"]["type"], "Smart Turn" in session["notes"][0]) == (
        "server_vad",
        True,
    )
    assert kinds(events[3:]) == [
        *(f"input_audio_buffer.{kind}" for kind in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done", f"{transcription}.delta", f"{transcription}.completed"),
        *(f"response.{kind}" for kind in ("created", "output_item.added", "content_part.added")),
        *(f"response.output_audio{kind}" for kind in ("_transcript.delta", ".delta", ".done", "_transcript.done")),
        *(f"response.{kind}" for kind in ("content_part.done", "output_item.done", "done")),
    ]
    assert [message["content"] for message in server.chat.bodies[-1]["messages"]] == ["Be brief.", "What is my name?"]
    sound = joined(event["delta"] for event in events if event["type"] == "response.output_audio.delta")
    assert sound == solo(iter(["Fine."]), speaker="aiden", **SHORT)


@pytest.mark.parametrize(("kind", "format"), [("audio/pcmu", "ulaw"), ("audio/pcma", "alaw")])
def test_a_telephone_is_heard_and_answered(server, kind, format):
    encoder, side = AudioEncoder(format, 8000), {"format": {"type": kind}}
    with server.talk(REALTIME) as talk:
        talk.send(type="session.update", session={"audio": {"input": side, "output": side}, **SHORT})
        say(talk, encoder.add(spoken(0.5, "weather", 1)) + encoder.finish())
        events = talk.until(DONE)
    assert "weather in paris" in server.chat.bodies[-1]["messages"][-1]["content"].lower()
    assert len(joined(event["delta"] for event in events if event["type"] == "response.output_audio.delta")) == 1920


def test_items_can_be_placed_read_cut_and_deleted_and_an_answer_can_be_aside_or_written(server):
    with server.talk(f"{REALTIME}&intent=conversation") as talk:
        for name, after in (("b", None), ("a", "root"), ("c", "b"), ("x", None)):
            talk.send(type="conversation.item.create", item={**item(name), "id": name}, previous_item_id=after)
        talk.send(type="conversation.item.delete", item_id="x")
        talk.send(type="response.create", response={"metadata": {"client_event_id": "mine"}, **SHORT})
        answer = talk.until(DONE)[-1]["response"]
        talk.send(type="conversation.item.truncate", item_id=answer["output"][0]["id"], audio_end_ms=10**6)
        assert talk.until(bool)[0]["audio_end_ms"] == 240
        aside = {"conversation": "none", "input": [item("echo *Aside*")], "output_modalities": ["text"]}
        talk.send(type="response.create", response=aside)
        (written,) = talk.until(DONE)[-1]["response"]["output"]
        talk.send(type="conversation.item.retrieve", item_id=written["id"], event_id="asked")
        talk.send(type="response.cancel")
        missing, needless = (talk.until(bool)[0]["error"] for _ in range(2))
    assert (answer["metadata"], server.chat.bodies[0]["messages"][1]["content"]) == (
        {"client_event_id": "mine"},
        "a\nb\nc",
    )
    assert written["content"] == [{"type": "output_text", "text": "*aside*"}]
    assert (missing["code"], missing["event_id"]) == ("item_retrieve_invalid_item_id", "asked")
    assert needless["message"].startswith("Cancellation failed")


@pytest.mark.parametrize("instructions", ["", "Read it aloud."])
def test_a_client_that_never_sends_audio_is_still_read_to(server, solo, instructions):
    with server.talk(REALTIME) as talk:
        talk.send(type="session.update", session={"instructions": instructions, **SHORT})
        talk.send(type="conversation.item.create", item=item(HELLO))
        talk.send(type="response.create")
        events = talk.until(DONE)
    assert joined(event.get("delta") for event in events) == solo(HELLO, speaker="aiden", **SHORT)


def test_a_greeting_that_is_asked_for_just_before_the_microphone_opens_is_an_answer(server, monkeypatch):
    monkeypatch.setattr(route, "GREETING_SECONDS", 120)
    with server.talk(REALTIME) as talk:
        talk.send(type="session.update", session={"instructions": "Be kind.", **SHORT})
        talk.send(type="conversation.item.create", item=item("echo welcome"))
        talk.send(type="response.create")
        say(talk, spoken(0.1))
        events = talk.until(DONE)
    assert events[-1]["response"]["output"][0]["content"][0]["transcript"] == "welcome"
    assert [event["type"] for event in events].count("conversation.item.added") == 2


def test_each_mistake_is_named_and_the_call_goes_on(server):
    def listening(**given):
        return {"type": "session.update", "session": {"audio": {"input": given}}}

    mistakes = [
        {"type": "input_audio_buffer.append", "audio": "not base64!"},
        {"type": "input_audio_buffer.commit"},
        {"type": "output_audio_buffer.clear"},
        {"type": "conversation.item.create", "item": item("\ud800")},
        {"type": "conversation.item.create", "item": {"content": [{"type": "input_image"}]}},
        {"type": "conversation.item.truncate", "item_id": "a", "audio_end_ms": 10**400},
        {"type": "session.update", "session": {"tools": [{"type": "mcp", "name": "a"}]}},
        {"type": "session.update", "session": {"type": "transcription"}},
        {"type": "session.update", "session": {"audio": 1}},
        {"type": "response.create", "response": {"seed": -1}},
        listening(format={"type": "audio/pcm", "rate": 16_000}),
        listening(transcription={"language": "xx"}),
        *(
            listening(turn_detection={name: 10**400})
            for name in ("threshold", "prefix_padding_ms", "silence_duration_ms")
        ),
    ]
    with server.talk(f"{REALTIME}&intent=conversation") as talk:
        for number, mistake in enumerate(mistakes):
            talk.send(**mistake, event_id=str(number))
            error = talk.until(of_type("error"))[-1]["error"]
            assert (error["event_id"], error["type"]) == (str(number), "invalid_request_error"), error
        talk.send(type="session.update", session={"chat_url": "http://127.0.0.1:1/v1", **SHORT})
        talk.send(type="response.create")
        assert talk.until(DONE)[-1]["response"]["status"] == "completed"


def test_a_call_beyond_the_limit_is_refused_at_its_start_and_one_that_is_over_is_told(server):
    path = f"{REALTIME}&intent=conversation"
    with server.talk(path) as first, server.talk(f"{path}&seconds=3") as brief, server.talk(path) as extra:
        for talk in (first, brief):
            talk.send(type="session.update", session={})
            talk.until(lambda event: "expires_at" in event.get("session", ()))
        extra.send(type="session.update", session={})
        for talk, code in ((extra, "overloaded"), (brief, "session_expired")):
            assert talk.until(of_type("error"))[-1]["error"]["code"] == code
            with pytest.raises(ConnectionClosed):
                talk.until(DONE)


def test_audio_that_comes_too_fast_waits_and_none_is_lost(server, monkeypatch):
    monkeypatch.setattr(route, "AHEAD_SECONDS", 1)
    with server.talk("/v1/realtime?intent=transcription") as talk:
        begun = time.monotonic()
        for part in (11, "recall", 1):
            say(talk, spoken(part))
        assert talk.until(of_type("input_audio_buffer.speech_started"))[-1]["audio_start_ms"] > 10_500
        assert time.monotonic() - begun >= 1
        assert talk.until(lambda event: "transcript" in event)[-1]["transcript"] == "What is my name?"


def test_a_browser_shows_a_client_secret_or_the_key_as_a_subprotocol(server, monkeypatch):
    def opened(key):
        protocols = ["realtime", f"openai-insecure-api-key.{key}"]
        address, page = server.url.replace("http", "ws") + REALTIME, "https://app.example"
        with connect(address, subprotocols=protocols, origin=page, proxy=None) as socket:
            return socket.subprotocol, json.loads(socket.recv(60))["session"]["instructions"]

    made = server.sdk.realtime.client_secrets.create(session={"type": "realtime", "instructions": "Be odd."})
    secret = ClientSecretCreateResponse.model_validate(made.model_dump()).value
    assert (secret[:3], opened(secret), opened(KEY)) == ("ek_", ("realtime", "Be odd."), ("realtime", ""))
    for path in ("/v1/realtime/client_secrets", "/v1/audio/speech"):
        assert (
            httpx.post(server.url + path, headers={"authorization": f"Bearer {secret}"}, trust_env=False).status_code
            == 401
        )
    monkeypatch.setattr(time, "time", lambda: made.expires_at)
    for key in (secret, "wrong"):
        with pytest.raises(InvalidStatus, match="401"):
            opened(key)


@pytest.mark.slow
@pytest.mark.parametrize("client", ["openai", "agents", "pipecat", "livekit"])
def test_a_client_holds_three_turns_with_an_interruption_and_a_tool_call_and_then_transcribes(server, tmp_path, client):
    for name in ("story", "weather", "recall", "name"):
        (tmp_path / name).write_bytes(spoken(8 if name == "recall" else 0.5, name, 1.2))  # it hears that answer out
    script = Path(__file__).parent / "clients" / f"call_with_{client}.py"
    command = [sys.executable if client == "openai" else clients_python(), script, server.url, KEY, tmp_path]
    # Nothing of the user's, such as a real key, a proxy or a tracing endpoint, reaches the client.
    environment = {"PATH": os.environ["PATH"], "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-5000:]
    got = json.loads(done.stdout.splitlines()[-1])
    assert (got["errors"], got["cities"], got["sound"] > 0, "Margaret" in got["transcript"]) == (
        [],
        ["Paris"],
        True,
        True,
    )

    ended = [event["response"] for event in server.sent if event["type"] == "response.done"]
    assert [each["status"] for each in ended[-4:]] == ["cancelled", "completed", "completed", "completed"]
    system, *messages = server.chat.bodies[-1]["messages"]
    said = " ".join(message["content"] for message in messages)
    assert system["content"] == "Be brief."
    assert [message["role"] for message in messages[-4:]] == ["assistant", "tool", "assistant", "user"]
    assert ("story" in said, "Paris" in said, said.endswith("What is my name?")) == (True, True, True)
