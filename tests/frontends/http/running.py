"""The routes in this process, with real clients on loopback."""

import base64
import io
import json
from contextlib import contextmanager

import av
import httpx
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from tests.helpers import eventually
from zerostream.frontends.http import Api, Settings
from zerostream.frontends.http.server import listen, serving
from zerostream.serving.service import Service

KEY = "a-key-for-tests"
BEARER = {"authorization": f"Bearer {KEY}"}
HELLO = "Hello there."
ENDLESS = "and on " * 2000
SHORT = {"seed": 1, "max_frames": 3}


def decoded(content):
    """(samples, their rate)"""
    with av.open(io.BytesIO(content), "r") as file:
        frames = list(file.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def joined(pieces):
    return b"".join(base64.b64decode(piece) for piece in pieces if piece)


def samples_of(exposition):
    return [sample for family in text_string_to_metric_families(exposition) for sample in family.samples]


class Talk:
    """A socket of JSON messages."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, **message):
        self.socket.send(json.dumps(message))

    def until(self, last):
        """The messages up to the first of which `last` is true."""
        messages = [json.loads(self.socket.recv(60))]
        while not last(messages[-1]):
            messages.append(json.loads(self.socket.recv(60)))
        return messages


class Running:
    def __init__(self, url, api=None, listener=None):
        self.url, self.api, self.receipts = url, api, api and api.service.receipts
        self.listener = listener
        self.http = httpx.Client(base_url=url, headers=BEARER, timeout=120, trust_env=False)
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def speak(self, **fields):
        return self.http.post("/v1/audio/speech", json={"input": HELLO, "response_format": "pcm", **SHORT, **fields})

    def endless(self, **fields):
        body = {"input": ENDLESS, "response_format": "pcm", **fields}
        return self.http.stream("POST", "/v1/audio/speech", json=body)

    @contextmanager
    def talk(self, path, headers=()):
        address, headers = self.url.replace("http", "ws") + path, {**BEARER, **dict(headers)}
        with connect(address, additional_headers=headers, proxy=None, max_queue=None, open_timeout=60) as socket:
            yield Talk(socket)

    def metric(self, name, **labels):
        found = samples_of(self.http.get("/metrics").text)
        return sum(s.value for s in found if s.name == f"zerostream_{name}" and labels.items() <= s.labels.items())

    def settle(self):
        eventually(lambda: not self.api.service.running and not self.api.calls)


class Recording(Service):
    """Keeps every receipt."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.receipts = []

    def _forget(self, handle):
        self.receipts.append(handle.receipt)
        super()._forget(handle)


@contextmanager
def running(workloads, slots=None, queue=64, **settings):
    service = Recording(workloads, slots=slots, queue=queue)
    api, listener = Api(service, Settings(**{"api_key": KEY, "voices": None, **settings})), listen(None, 0)
    try:
        with serving(api, listener):
            yield Running(f"http://127.0.0.1:{listener.getsockname()[1]}", api, listener)
    finally:
        service.close()
