"""Pipecat and LiveKit with their default settings, and Open WebUI's requests."""

import base64
import json
import os
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
from scipy.signal import correlate, resample_poly

from tests.frontends.http.environment import clients_python
from tests.frontends.http.running import KEY, decoded, joined, running
from zerostream.serving.catalogue import load_catalogue


@pytest.fixture
def server(workloads, repeatable_seeds):
    with running({**workloads, **load_catalogue({"transcription": "seeded-tiny"}).workloads}) as server:
        yield server


def calls(client, server):
    script = Path(__file__).parent / "clients" / f"with_{client}.py"
    # Nothing of the user's, such as a real key, a proxy or a tracing endpoint, reaches the client.
    environment = {"PATH": os.environ["PATH"], "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
    done = subprocess.run([clients_python(), script, server.url, KEY], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    found = json.loads(done.stdout.splitlines()[-1])
    return {name: {**got, "pcm": base64.b64decode(got.get("pcm", ""))} for name, got in found.items()}


def again(receipt):
    """A client's defaults have no seed, so the Python API is given the one that was drawn."""
    return {"seed": receipt.seed, "path": receipt.details.get("kernel_path", "auto")}


@pytest.mark.slow
def test_pipecat(server, solo, solo_reply):
    found = calls("pipecat", server)
    server.settle()
    assert [got["errors"] for got in found.values()] == [[]] * 7
    *spoken, chat, cut, _, cut_too, _, transcript = server.receipts
    speakers = {"speech": "aiden", "realtime": "serena", "elevenlabs": "aiden"}
    for (name, speaker), receipt in zip(speakers.items(), spoken, strict=True):
        assert found[name]["pcm"] == solo("Hi there.", speaker=speaker, **again(receipt)), name
        assert " ".join(found[name]["spoken"]).strip() == "Hi there.", name
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert found["chat"]["text"] == solo_reply(messages=turns, **again(chat))[0]
    assert found["transcription"]["text"] == transcript.details["text"].strip() != ""
    assert (cut.stop_reason, cut_too.stop_reason) == ("cancelled", "cancelled")
    assert [found[f"{name} interrupted"]["spoken"][-1].strip() for name in ("realtime", "elevenlabs")] == ["Oh."] * 2


@pytest.mark.slow
def test_livekit(server, solo, solo_reply):
    found = calls("livekit", server)
    *spoken, chat, transcript = server.receipts
    speakers = {"speech": "ryan", "elevenlabs whole": "serena", "elevenlabs": "serena"}
    for (name, speaker), receipt in zip(speakers.items(), spoken, strict=True):
        heard, rate = np.frombuffer(found[name]["pcm"], "<i2"), found[name]["rate"]
        assert rate == (24_000 if name == "speech" else 22_050)
        assert len(heard) / rate == pytest.approx(receipt.steps * 0.08, abs=0.12)
        made = np.frombuffer(solo("Hi there.", speaker=speaker, **again(receipt)), "<i2")
        assert likeness(heard, resample_poly(made.astype(float), rate, 24_000)) > 0.5, name
    assert found["transcription"]["text"] == transcript.details["text"] != ""
    assert found["elevenlabs"]["spoken"].strip() == "Hi there."
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert found["chat"]["text"] == solo_reply(messages=turns, **again(chat))[0]


@pytest.mark.slow
def test_pipecat_and_livekit_each_run_two_tool_calls_and_get_the_answer(calling):
    found = calls("tools", calling)
    assert [sorted(found[client]["text"].split(", ")) for client in ("pipecat", "livekit")] == [["19", "4"]] * 2


def likeness(a, b):
    """The correlation at the best delay, since mp3 adds one."""
    a, b = a - a.mean(), b - b.mean()
    return correlate(a, b).max() / np.linalg.norm(a) / np.linalg.norm(b)


def test_open_webuis_requests(server):
    """As 0.12.4 makes them. `max_frames` and `max_tokens` are extra parameters, which its settings can add."""
    with httpx.Client(base_url=f"{server.url}/v1", trust_env=False) as keyless:
        model, voice = (
            keyless.get("/audio/models").json()["models"][0],
            keyless.get("/audio/voices").json()["voices"][0],
        )
    body = {"input": "Hi.", "voice": voice["id"], "model": model["id"], "max_frames": 3}
    speech = server.http.post("/v1/audio/speech", json=body)
    assert (voice["name"], speech.headers["content-type"], decoded(speech.content)[1]) == (
        "aiden",
        "audio/mpeg",
        24_000,
    )

    body = {"model": server.http.get("/v1/models").json()["data"][0]["id"], "stream": True, "max_tokens": 3}
    chat = server.http.post("/v1/chat/completions", json={**body, "messages": [{"role": "user", "content": "Hi"}]})
    assert chat.text.endswith("data: [DONE]\n\n")

    same = {"output_modalities": ["audio"], "tools": [], "tool_choice": "none", "instructions": "Read it aloud."}
    output = {"format": {"type": "audio/pcm", "rate": 24000}, "voice": "marin"}
    audio = {"input": {"turn_detection": None, "transcription": None}, "output": output}
    said = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi."}]}]
    with server.talk("/v1/realtime?model=gpt-realtime-2.1-mini") as talk:
        talk.send(type="session.update", session={"type": "realtime", "audio": audio, **same})
        talk.send(type="response.create", response={"conversation": "none", "input": said, **same, "max_frames": 3})
        events = talk.until(lambda event: event["type"] in ("response.done", "error"))
    assert events[-1]["response"]["status"] == "completed"
    assert len(joined(event.get("delta") for event in events)) == 3 * 1920 * 2
