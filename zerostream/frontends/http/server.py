"""The process around the routes: its log, its signals and, without the page, its web server."""

from __future__ import annotations

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import parent_process

import uvicorn

from zerostream.core.errors import RequestError
from zerostream.frontends.http.api import Api
from zerostream.frontends.http.backend import STARTING
from zerostream.frontends.http.errors import log
from zerostream.serving.front_process import run_in_front
from zerostream.serving.service import BaseService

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
        # A second one does not wait. A forked server may get the first twice, and ends anyway if its parent does.
        signal.signal(signal.SIGTERM, signal.SIG_IGN if parent_process() else signal.SIG_DFL)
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
    api.attach(server := uvicorn.Server(config), [listener])
    thread = threading.Thread(target=server.run, args=([listener],), name="zerostream-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)


def run(api: Api, listener: socket.socket) -> None:
    """Serve the routes alone, until SIGTERM or Ctrl-C."""

    def front(service: BaseService) -> None:
        api.service, api.state = service, STARTING
        api.spread()
        with suppress(KeyboardInterrupt), serving(api, listener), on_sigterm(api.drain):
            api.warm(settle=True)
            announce(*listener.getsockname()[:2])
            while True:
                time.sleep(0.2)  # a signal that another thread takes would not end a longer wait

    log_requests()
    try:
        run_in_front(api.service, front, listener)
    finally:
        api.service.close()
