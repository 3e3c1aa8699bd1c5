"""The process around the routes: its log, its signals and, without the page, its web server."""

from __future__ import annotations

import gc
import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import uvicorn

from zerostream.core.errors import RequestError, RunError
from zerostream.frontends.http.api import Api
from zerostream.frontends.http.backend import DRAINING, READY, STARTING
from zerostream.frontends.http.errors import log
from zerostream.serving.link import Host, LinkedService
from zerostream.serving.service import Service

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
    with _front(api, listener) as (tell, wait), suppress(KeyboardInterrupt):

        def drain() -> None:
            tell(DRAINING)
            wait()

        with on_sigterm(drain):
            api.warm()
            gc.freeze()  # or a full collection would stop every stream for longer than a first chunk plays
            tell(READY)
            wait()
            raise RunError("The web server has stopped.")


@contextmanager
def _front(api: Api, listener: socket.socket) -> Iterator[tuple[Callable[[str], None], Callable[[], None]]]:
    """Starts the web server. Gives a function that tells it its next state, and one that waits for it to end.

    On Linux it is a fork, which needs the models only to check requests. Elsewhere forking is unsafe.
    """
    (orders, told), service = Pipe(duplex=False), api.service
    front: threading.Thread | BaseProcess
    if sys.platform == "linux" and isinstance(service, Service):
        ours, theirs = socket.socketpair()

        def forked() -> None:
            for each in (signal.SIGINT, signal.SIGTERM):  # they may be sent to a whole group of processes
                signal.signal(each, signal.SIG_IGN)
            ours.close()
            told.close()
            api.service = LinkedService(service.workloads, theirs, service.slots, service.queue)
            _follow(orders, api, listener)

        (front := get_context("fork").Process(target=forked, name="zerostream-http")).start()
        for held in (theirs, listener):
            held.close()
        Host(service, ours)
    else:
        (front := threading.Thread(target=_follow, args=(orders, api, listener), daemon=True)).start()
    try:
        yield told.send, front.join
    finally:
        told.close()
        front.join()
        service.close()


def _follow(orders: Connection, api: Api, listener: socket.socket) -> None:
    with suppress(EOFError), serving(api, listener):
        while orders.recv() == READY:
            api.state = READY
            gc.freeze()
            announce(*listener.getsockname()[:2])
        api.drain()
