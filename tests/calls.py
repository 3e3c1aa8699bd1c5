"""What the tests of conversations share: recorded turns, and a chat server that follows a script."""

import json
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.oracle.cases import FIXTURES
from zerostream.core.errors import DownloadError
from zerostream.media.recordings import read_recording
from zerostream.workloads.transcription.workload import Transcription

RATE = 24_000
WEATHER = {"name": "weather", "description": "The weather.", "parameters": {"type": "object", "properties": {}}}
STORY = "Once upon a time there was a small boat. "


@cache
def turn(name, rate=RATE):
    """`name`, `weather`, `story`, `recall`, `yes` or `austen`, with no silence at either end."""
    samples = read_recording(FIXTURES / ("austen.flac" if name == "austen" else f"turns/{name}.opus"), rate, 60)
    loud = np.flatnonzero(np.abs(samples) > 0.02)
    return samples[loud[0] : loud[-1]]


def quiet(seconds, rate=RATE):
    return np.random.default_rng(0).normal(0, 1e-3, round(seconds * rate)).astype(np.float32)


def spoken(*parts, rate=RATE):
    """As 16-bit bytes. A part is a turn's name, seconds of quiet, or samples."""
    pieces = [turn(p, rate) if isinstance(p, str) else quiet(p, rate) if np.isscalar(p) else p for p in parts]
    return (np.concatenate(pieces).clip(-1, 1) * 32767).astype("<i2").tobytes()


@cache
def trained_whisper():
    try:
        (whisper := Transcription("openai/whisper-tiny")).load()
    except DownloadError as error:
        pytest.skip(str(error))
    return whisper


class Script(BaseHTTPRequestHandler):
    """A story never ends, so that it is sure to be interrupted."""

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
        last = body["messages"][-1]
        said = last["content"].lower().rpartition("\n")[2]
        self.send_response(500 if "break" in said or self.path != "/v1/chat/completions" else 200)
        self.end_headers()
        if "story" in said or "hush" in said:
            self.say(STORY * ("story" in said))
            with suppress(OSError):
                self.rfile.read(1)
            self.server.left.release()
        elif "garble" in said:
            self.wfile.write(b"data: <html>\n\n")
        elif "weather" in said and body.get("tools") and last["role"] == "user":
            self.event({"tool_calls": [{"index": 0, "id": "call_1", "function": {"name": "weather"}}]})
            for piece in ('{"city":', ' "Paris"}'):
                self.event({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
            self.event({}, "tool_calls")
        else:
            self.say(
                last["content"]
                if last["role"] == "tool"
                else last["content"].lower().partition("echo ")[2] or "**Fine**. 🙂"
            )
            self.event({}, "stop")

    def say(self, text):
        for start in range(0, len(text), 3):
            self.event({"content": text[start : start + 3]})

    def event(self, delta, finish=None):
        with suppress(OSError):
            self.wfile.write(
                f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n".encode()
            )

    def log_message(self, *_):
        pass


@contextmanager
def chat_server():
    """It has its `url`, the `bodies` that it was sent, and a semaphore that counts the callers who have `left`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Script) as server:
        server.url, server.bodies, server.left = f"http://127.0.0.1:{server.server_port}/v1", [], threading.Semaphore(0)
        server.block_on_close = False
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
