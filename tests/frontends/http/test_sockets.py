"""OpenAI's Realtime socket, and ElevenLabs' multi-stream one."""

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.frontends.http.running import ENDLESS, HELLO, KEY, SHORT, decoded, joined, running
from tests.helpers import eventually

REALTIME = "/v1/realtime?model=gpt-realtime"
ELEVEN = "/v1/text-to-speech/ryan/multi-stream-input?model_id=eleven_flash_v2_5&output_format=pcm_24000"


def item(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def of_type(kind):
    return lambda message: message["type"] == kind


def final(message):
    return message.get("isFinal")


def sounds(message):
    return message.get("audio")


def audio(messages, name=None):
    return joined(message.get("audio") for message in messages if name in (None, message["contextId"]))


def test_the_sdk_hears_its_messages_read_aloud(server, solo):
    base = str(server.sdk.base_url).replace("http", "ws")
    with server.sdk.with_options(websocket_base_url=base).realtime.connect(model="gpt-realtime") as connection:
        output = {"voice": "marin", "format": {"type": "audio/pcm", "rate": 24000}}
        connection.session.update(session={"type": "realtime", "audio": {"output": output}, **SHORT})
        connection.conversation.item.create(item=item(HELLO))
        connection.response.create(response={"instructions": "Read it.\n\nDelivery instructions: Sadly."})
        events = [connection.recv()]
        while events[-1].type not in ("response.done", "error"):
            events.append(connection.recv())
    assert [event.type for event in events[:2]] == ["session.created", "session.updated"]
    assert (events[1].session.audio.output.voice, events[-1].response.status) == ("marin", "completed")
    sound = joined(event.delta for event in events if event.type == "response.output_audio.delta")
    assert sound == solo(HELLO, speaker="serena", instruct="Sadly.", **SHORT)


def test_responses_run_side_by_side_and_one_is_cancelled_alone(server, solo):
    with server.talk(REALTIME) as talk:
        talk.send(type="response.create", response={"input": [item(ENDLESS)], "metadata": {"n": "long"}})
        _, long, _ = talk.until(of_type("response.output_audio.delta"))
        talk.send(type="response.create", response={"input": [item(HELLO)], "metadata": {"n": "short"}, **SHORT})
        *events, done = talk.until(of_type("response.done"))
        talk.send(type="response.cancel", response_id=long["response"]["id"])
        cancelled = talk.until(of_type("response.done"))[-1]["response"]
        talk.send(type="response.cancel", response_id=cancelled["id"], event_id="again")
        (late,) = talk.until(of_type("error"))
    sound = joined(event.get("delta") for event in events if event.get("response_id") == done["response"]["id"])
    assert (sound, done["response"]["metadata"]) == (solo(HELLO, speaker="aiden", **SHORT), {"n": "short"})
    assert (cancelled["status"], cancelled["metadata"]) == ("cancelled", {"n": "long"})
    assert (late["error"]["code"], late["error"]["event_id"]) == ("response_cancel_not_active", "again")


def test_realtime_names_each_refusal_and_goes_on(server):
    refused = {
        "type": {"type": "input_audio_buffer.append", "audio": ""},
        "session.tools": {"type": "session.update", "session": {"tools": [{"name": "f"}]}},
        "session.output_modalities": {"type": "session.update", "session": {"output_modalities": ["text"]}},
        "voice": {"type": "session.update", "session": {"audio": {"output": {"voice": "nobody"}}}},
        "response.input[0].role": {"type": "response.create", "response": {"input": [{"role": "system"}]}},
    }
    with server.talk(REALTIME) as talk:
        for param, message in refused.items():
            talk.send(**message)
            assert talk.until(of_type("error"))[-1]["error"]["param"] == param
        talk.send(type="response.create")
        empty = talk.until(of_type("response.done"))[-1]["response"]
        telephone = {"output": {"format": {"type": "audio/pcmu"}}}
        talk.send(type="response.create", response={"input": [item(HELLO)], "audio": telephone, **SHORT})
        events = talk.until(of_type("response.done"))
    assert (empty["status"], empty["status_details"]["error"]["message"]) == ("failed", "The text is empty.")
    assert len(joined(event.get("delta") for event in events)) == 3 * 0.08 * 8000


def test_text_is_spoken_while_it_arrives_however_it_is_cut(server, solo):
    text = "Well now, hear me."
    with server.talk(f"{ELEVEN}&seed=1") as talk:
        talk.send(context_id="a", text=" ", max_frames=20)
        for piece in (text[:3], text[3:11]):
            talk.send(context_id="a", text=piece)
        messages = talk.until(sounds)
        talk.send(text="")
        talk.send(context_id="a", text=text[11:], flush=True)
        talk.send(context_id="a", close_context=True)
        messages += talk.until(final)
    assert audio(messages) == solo(iter([text]), speaker="ryan", seed=1, max_frames=20)
    timed = messages[-2]["alignment"]
    assert "".join(timed["chars"]) == f"{text} "
    assert timed["charStartTimesMs"][-1] + timed["charDurationsMs"][-1] == pytest.approx(
        len(audio(messages)) / 48, abs=2
    )


def test_a_contexts_sentences_come_in_order_as_one_stream(server, solo):
    found = {}
    for format in ("pcm_24000", "mp3_22050_32"):
        with server.talk(f"{ELEVEN}&auto_mode=true&language_code=de".replace("pcm_24000", format)) as talk:
            for text in ("Eins. ", "... ", "Zwei. "):
                talk.send(context_id="a", text=text, **SHORT)
            talk.send(context_id="a", flush=True, close_socket=True)
            found[format] = audio(talk.until(final))
            with pytest.raises(ConnectionClosed, match="1000"):
                talk.until(final)
    whole = b"".join(solo(text, speaker="ryan", language="german", **SHORT) for text in ("Eins.", "Zwei."))
    samples, rate = decoded(found["mp3_22050_32"])
    assert (found["pcm_24000"], rate) == (whole, 22050)
    assert 0 <= len(samples) / rate - 6 * 0.08 < 0.1


@pytest.mark.parametrize("flushed", [False, True])
def test_a_context_is_stopped_in_mid_utterance_and_its_neighbour_is_not(server, solo, flushed):
    with server.talk(ELEVEN) as talk:
        talk.send(context_id="long", text=ENDLESS, flush=flushed, close_context=flushed)
        talk.until(sounds)
        talk.send(context_id="short", text=HELLO, flush=True, close_context=True, **SHORT)
        talk.send(context_id="long", close_context=True)
        messages = talk.until(final) + talk.until(final)
    assert audio(messages, "short") == solo(HELLO, speaker="ryan", **SHORT)
    assert sorted(receipt.stop_reason for receipt in server.receipts) == ["cancelled", "max_frames"]


def test_a_context_that_fails_is_told_once_and_its_later_text_is_not_spoken(server):
    with server.talk(ELEVEN) as talk:
        talk.send(context_id="a", text="One two", top_p=7)
        error, _ = talk.until(final)
        talk.send(context_id="a", text="three.", flush=True, close_context=True)
        talk.send(context_id="b", text=HELLO, flush=True, close_context=True, **SHORT)
        later = talk.until(final)
    assert (error["contextId"], "top" in error["error"].lower()) == ("a", True)
    assert {message["contextId"] for message in later} == {"b"}


def test_a_contexts_name_can_be_used_again_and_its_turns_come_whole_and_in_order(server, solo):
    texts = ("One.", "And two.", "Three, at last.")
    with server.talk(ELEVEN) as talk:
        for text in texts:
            talk.send(context_id="a", text=text, flush=True, **SHORT)
            talk.send(context_id="a", close_context=True)
        turns = [audio(talk.until(final)) for _ in texts]
    assert turns == [solo(text, speaker="ryan", **SHORT) for text in texts]


@pytest.mark.parametrize("key", [KEY, "wrong"])
@pytest.mark.parametrize("place", ["xi_api_key", "xi-api-key", "authorization", "query"])
def test_elevenlabs_key_may_come_in_the_first_message_or_the_query(server, place, key):
    query = f"&xi-api-key={key}" * (place == "query")
    given = {} if query else {place: "Bearer " * (place == "authorization") + key}
    with server.talk(ELEVEN + query, {"authorization": "none"}) as talk:
        talk.send(context_id="a", text=HELLO, flush=True, close_context=True, **SHORT, **given)
        (first,) = talk.until(bool)
    assert (bool(first.get("audio")), first.get("code")) == ((True, None) if key == KEY else (False, "invalid_api_key"))


def test_a_whole_text_is_spoken_at_the_rate_asked_for(server):
    body = {"text": HELLO, "voice_settings": {"stability": 0.5}, **SHORT}
    response = server.http.post("/v1/text-to-speech/ryan/stream?output_format=pcm_48000", json=body)
    doubled, plain = (np.frombuffer(r.content, "<i2") for r in (response, server.speak(voice="ryan")))
    assert np.corrcoef(doubled[::2], plain)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v1/realtime?model=whisper-1", 404),
        ("/v1/nothing", 404),
        (ELEVEN.replace("ryan", "nobody"), 400),
        (ELEVEN.replace("pcm_24000", "pcm_9"), 400),
        (f"{ELEVEN}&language_code=xx", 400),
        (f"{ELEVEN}&seed=one", 400),
    ],
)
def test_a_bad_address_is_refused_before_the_upgrade(server, path, status):
    with pytest.raises(InvalidStatus) as caught, server.talk(path):
        pass
    assert caught.value.response.status_code == status


def test_a_socket_that_closes_frees_its_slots(server):
    with server.talk(ELEVEN) as eleven, server.talk(REALTIME) as realtime:
        eleven.send(context_id="waiting", text="Some words and")
        realtime.send(type="response.create", response={"input": [item(ENDLESS)]})
        eventually(lambda: server.metric("active_streams") == 2)
    server.settle()
    assert server.metric("active_streams") == 0


def test_the_limits_on_sockets(workloads):
    with running(workloads, max_sockets=1, max_socket_streams=2, max_bytes=1000) as server:
        with server.talk(ELEVEN) as talk:
            with pytest.raises(InvalidStatus, match="429"), server.talk(REALTIME):
                pass
            for name in "abc":
                talk.send(context_id=name, text=" ")
            talk.socket.send("not JSON")
            errors = talk.until(lambda message: message["contextId"] is None)
            assert [(e["contextId"], e["code"]) for e in errors] == [("c", "overloaded"), (None, "invalid_json")]
            talk.send(context_id="a", text="a" * 1000)
            with pytest.raises(ConnectionClosed, match="1009"):
                talk.until(final)
        server.settle()
        with server.talk(f"{ELEVEN}&inactivity_timeout=1") as talk, pytest.raises(ConnectionClosed, match="1001"):
            talk.until(final)
