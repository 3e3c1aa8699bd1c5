"""The process around the routes: its log, its signals and, without the page, its web server."""

from __future__ import annotations

import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn

from zerostream.core.errors import RequestError
from zerostream.frontends.http.api import STARTING, Api
from zerostream.frontends.http.errors import log

HOST, PORT = "127.0.0.1", 7860


def log_requests() -> None:
    """To standard error, unless the program has set up logging for itself."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.addHandler(handler)
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


@contextmanager
def on_sigterm(drain: Callable[[], None]) -> Iterator[None]:
    """SIGTERM calls `drain`, and then stops the main thread as Ctrl-C does."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one does not wait
        drain()
        raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def listen(host: str | None, port: int | None) -> socket.socket:
    host, port = (host or HOST).strip("[]"), PORT if port is None else port
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise RequestError(f"Cannot listen on port {port} of {host}: {str(error).rstrip('.')}.") from error
    # Connections inherit it. Without it the first chunk can wait 40 ms behind the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def announce(host: str, port: int) -> None:
    print(f"* Running on local URL:  http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)


@contextmanager
def serving(api: Api, listener: socket.socket) -> Iterator[None]:
    """Serve on a thread. In the main one uvicorn would take the signals, and cut every socket at the first."""
    config = uvicorn.Config(
        api, log_level="warning", access_log=False, timeout_graceful_shutdown=1, ws_per_message_deflate=False
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="zerostream-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)


def run(api: Api, listener: socket.socket) -> None:
    """Serve the routes alone, until SIGTERM or Ctrl-C."""
    log_requests()
    api.state = STARTING
    with suppress(KeyboardInterrupt), serving(api, listener), on_sigterm(api.drain):
        api.warm()
        gc.freeze()  # or a full collection would stop every stream for longer than a first chunk plays
        announce(*listener.getsockname()[:2])
        threading.Event().wait()
    api.service.close()
