import asyncio
import json

import numpy as np
import openai
import pytest

from tests.frontends.http.running import HELLO, KEY, SHORT, decoded, joined, running
from zerostream.core.errors import RequestError
from zerostream.frontends.http.voices import STOCK_VOICES, Voices
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.speech.router import Router

ASK = {"model": "tts-1", "voice": "ash", "input": HELLO, "extra_body": SHORT}


def events_of(response):
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n")[:-1]]


@pytest.fixture(scope="module")
def expected(solo):
    return solo(HELLO, speaker="ryan", **SHORT)


@pytest.fixture(scope="module")
def voices(tmp_path_factory, workloads):
    folder, width = tmp_path_factory.mktemp("voices"), workloads["speech"].open("seeded-tiny-base").config.talker.width
    for seed, name in enumerate(["My Aunt.safetensors", "alloy.SAFETENSORS"]):
        embedding = np.random.default_rng(seed).normal(size=width).astype("float32")
        (folder / name).write_bytes(Voice(embedding, "seeded").dumps())
    (folder / "._alloy.safetensors").write_bytes(b"as macOS leaves beside a copied file")
    return folder


def test_pcm_is_the_python_apis_samples_for_the_sync_and_the_async_sdk(server, expected):
    async def streamed():
        async with (
            openai.AsyncOpenAI(base_url=server.sdk.base_url, api_key=KEY) as client,
            client.audio.speech.with_streaming_response.create(**ASK, response_format="pcm") as response,
        ):
            return b"".join([piece async for piece in response.iter_bytes()]), response.headers

    sound, headers = asyncio.run(streamed())
    assert sound == server.sdk.audio.speech.create(**ASK, response_format="pcm").content == expected
    assert (headers["x-zerostream-seed"], headers["x-zerostream-weights"]) == ("1", "seeded")


@pytest.mark.parametrize(
    ("format", "media_type"),
    [(openai.omit, "mpeg"), ("opus", "ogg"), ("aac", "aac"), ("flac", "flac"), ("wav", "wav")],
)
def test_every_format_decodes_and_is_the_same_as_events(server, expected, format, media_type):
    reply = server.sdk.audio.speech.create(**ASK, response_format=format)
    samples, rate = decoded(reply.content)
    assert reply.response.headers["content-type"] == f"audio/{media_type}"
    assert 0 <= len(samples) / rate - 3 * 0.08 < 0.1
    assert samples.tobytes() == expected or format not in ("flac", "wav")

    *deltas, done = events_of(server.sdk.audio.speech.create(**ASK, response_format=format, stream_format="sse"))
    assert joined(delta["audio"] for delta in deltas) == reply.content
    assert (done["type"], done["usage"]["output_tokens"], done["receipt"]["seed"]) == ("speech.audio.done", 3, 1)


def test_speed_changes_the_length(server):
    assert len(server.speak(speed=2, max_frames=10).content) == pytest.approx(0.4 * 48_000, rel=0.1)


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [
        ({"voice": {"id": "Ono Anna"}, "language": "Japanese"}, {"speaker": "ono_anna", "language": "japanese"}),
        ({"voice": "onyx", "instructions": "Sadly."}, {"speaker": "uncle_fu", "instruct": "Sadly."}),
        ({"voice": "design", "instructions": "A child."}, {"instruct": "A child."}),
        ({"voice": "alloy", "model": "seeded-tiny-design", "instructions": "A child."}, {"instruct": "A child."}),
        ({"top_k": 3, "temperature": 0.5, "user": "me", "speed": None}, {"top_k": 3, "temperature": 0.5}),
    ],
)
def test_fields_reach_the_workload(server, solo, fields, parameters):
    assert server.speak(**fields).content == solo(HELLO, **parameters, **SHORT) != server.speak().content


def test_a_text_with_a_cast_and_pronunciations_is_narrated(server, solo):
    text, direction = "Hi. [pause 0.2s]\nANNA: Mott?", {"cast": {"ANNA": "serena"}, "say": {"Mott": "Mot"}}
    *deltas, done = events_of(server.speak(input=text, stream_format="sse", **direction))
    assert joined(delta["audio"] for delta in deltas) == solo(text, **direction, **SHORT)
    assert done["usage"]["input_tokens"] > 0


def test_switches_are_chosen_by_the_caller(server):
    server.speak(use="fusion")
    assert server.receipts[-1].engaged == ["fusion"]


def test_every_voice_of_openais_is_a_speaker(server):
    from openai.types.audio.speech_create_params import Voice as Theirs

    (names,) = (part.__args__ for part in Theirs.__args__ if hasattr(part, "__args__"))
    assert len(names) >= 10
    assert {STOCK_VOICES[name] for name in names} <= set(server.api.voices.names)


def test_saved_voices_are_offered_by_name_and_come_before_openais(workloads, solo, voices):
    with running(workloads, voices=str(voices)) as server:
        listed = [voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"]]
        aunt, alloy = (server.speak(voice=name).content for name in ("my aunt", "alloy"))
    assert listed[:3] == ["My Aunt", "alloy", "aiden"]
    assert aunt == solo(HELLO, voice=voices / "My Aunt.safetensors", **SHORT)
    assert alloy == solo(HELLO, voice=voices / "alloy.SAFETENSORS", **SHORT) != aunt


def test_a_clients_default_voice_works_on_a_model_without_speakers(voices):
    found = Voices(Router("seeded-tiny-base"), str(voices)).parameters("marin", "gpt-realtime")
    assert found == {"voice": voices / "My Aunt.safetensors"}


def test_a_bad_folder_of_voices_stops_the_server_from_starting(workloads, voices, tmp_path):
    with pytest.raises(RequestError, match="no saved voices"):
        Voices(workloads["speech"], str(tmp_path / "missing"))
    (tmp_path / "cut.safetensors").write_bytes((voices / "My Aunt.safetensors").read_bytes()[:-9])
    with pytest.raises(RequestError, match=r"cut\.safetensors.*truncated"):
        Voices(workloads["speech"], str(tmp_path))
    with pytest.raises(RequestError, match="need a Base"):
        Voices(Router("seeded-tiny-design"), str(voices))


@pytest.mark.parametrize(
    ("fields", "status", "param", "words"),
    [
        ({"input": None}, 400, "input", "required"),
        ({"input": " "}, 400, None, "empty"),
        ({"input": ["a"]}, 400, "input", "a string"),
        ({"input": "a " * 20_000}, 400, None, "too long"),
        ({"voice": "nobody"}, 400, "voice", "choose from aiden"),
        ({"model": "whisper-1"}, 404, "model", "choose from tts-1"),
        ({"response_format": "ogg"}, 400, "response_format", "mp3, opus"),
        ({"speed": 4.5}, 400, "speed", "0.25 to 4"),
        ({"seed": True}, 400, "seed", "a number"),
        ({"seed": -1}, 400, None, "seed"),
        ({"use": "turbo"}, 400, None, "turbo"),
        ({"pitch": 2}, 400, "pitch", "does not support 'pitch'"),
    ],
)
def test_bad_input_is_refused_in_openais_shape_before_any_work(server, fields, status, param, words):
    response = server.speak(**fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (status, "invalid_request_error", param)
    assert words in error["message"]
    assert server.receipts == []


def test_a_caller_cannot_name_a_file_of_the_servers(server, tmp_path, voices):
    (tmp_path / "text.txt").write_text("Private.")
    for field in ("file", "reference"):
        assert server.speak(input="", **{field: str(tmp_path / "text.txt")}).json()["error"]["param"] == field
    assert server.speak(voice=str(voices / "My Aunt.safetensors")).json()["error"]["param"] == "voice"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"input": "\\ud800"}', b'{"input": "a", "voice": "\\ud800"}']
    + [b'{"input": "a", "%s": NaN}' % name for name in (b"speed", b"seed", b"temperature")],
    ids=lambda body: str(body[:40]),
)
def test_a_body_that_is_not_sound_json_is_a_400(server, body):
    assert server.http.post("/v1/audio/speech", content=body).status_code == 400


def test_the_lists_hold_what_can_be_asked_for(server):
    models = [model.id for model in server.sdk.models.list()]
    assert models == ["seeded-tiny", "seeded-tiny", "seeded-tiny-design", "seeded-tiny-base"]
    assert server.sdk.models.retrieve("seeded-tiny-base").workload == "speech"
    with pytest.raises(openai.NotFoundError):
        server.sdk.models.retrieve("some/other")
    for voice in server.http.get("/v1/audio/voices").json()["voices"]:
        assert server.speak(voice=voice["id"], instructions="Calm.", max_frames=1).status_code == 200


def test_a_pause_keeps_its_length_at_another_speed(server):
    sound = np.frombuffer(server.speak(input="A [pause:4s] B", speed=0.5, max_frames=None).content, "<i2")
    assert np.diff(np.flatnonzero(sound)).max() / 24_000 == pytest.approx(4, abs=0.05)
