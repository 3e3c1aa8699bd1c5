"""Small requests that could cost a server dearly. Each takes a client of it, and returns how it was answered."""

from __future__ import annotations

import io
import json
import select
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"
LEFT = "its caller left"


def one_hertz_flac() -> bytes:
    """A few kilobytes, whose first frame alone lasts over an hour."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", 1, {"frame_size": "60000"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 60_000), np.int16), format="s16", layout="mono")
        frame.sample_rate = 1
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def long_number(client: httpx.Client) -> str:
    return str(client.post(SPEECH, json={"input": "Hi.", "temperature": 10**400, "path": "batched"}).status_code)


def missing_package(client: httpx.Client) -> str:
    """Its caller waits for a few seconds of the compile."""
    return _impatient(client, {"input": "Hi.", "max_frames": 2, "use": "aoti", "path": "single"}, 5)


def many_pronunciations(client: httpx.Client) -> str:
    body = {"input": "a " * 9999, "say": {f"a w{number}": "b" for number in range(10_000)}}
    with ThreadPoolExecutor(6) as pool:
        return ", ".join(sorted(set(pool.map(lambda _: _impatient(client, body, 0.05), range(6)))))


def many_messages(client: httpx.Client) -> str:
    return str(client.post(CHAT, content=b'{"messages":[' + b"{}," * 329_999 + b"{}]}").status_code)


def one_hertz(client: httpx.Client) -> str:
    return str(client.post("/v1/audio/transcriptions", files={"file": ("a.flac", one_hertz_flac())}).status_code)


def stalled_reader(client: httpx.Client, seconds: float = 120) -> str:
    body = json.dumps({"input": "and on " * 2000, "response_format": "pcm", "speed": 0.25})
    headers = {"host": client.base_url.netloc.decode(), **client.headers, "content-length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a full window can hide the server's reset
        for name in {"TCP_KEEPIDLE", "TCP_KEEPINTVL"} & vars(socket).keys():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 1)
        connection.connect((client.base_url.host, client.base_url.port))
        connection.sendall(f"POST {SPEECH} HTTP/1.1\r\n{head}\r\n{body}".encode())
        (watch := select.poll()).register(connection, select.POLLHUP)
        return "hung up on" if watch.poll(seconds * 1e3) else "still connected"


def _impatient(client: httpx.Client, body: object, seconds: float) -> str:
    try:
        with client.stream("POST", SPEECH, json=body, timeout=httpx.Timeout(60, read=seconds)) as response:
            return str(response.status_code)
    except httpx.ReadTimeout:
        return LEFT


TROUBLE: dict[str, tuple[Callable[[httpx.Client], str], set[str]]] = {
    "A temperature of 400 digits": (long_number, {"400"}),
    "aoti with no package": (missing_package, {"200", LEFT}),
    "Six texts with 10,000 pronunciations": (many_pronunciations, {"200", LEFT, f"200, {LEFT}"}),
    "330,000 messages": (many_messages, {"400"}),
    "A recording at 1 Hz": (one_hertz, {"400"}),
    "A reader who stalls": (stalled_reader, {"hung up on"}),
}
"""With the answers that are right."""
