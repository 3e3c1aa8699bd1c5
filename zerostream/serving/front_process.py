"""A web server in a process of its own, so that it and the scheduler each have an interpreter to themselves."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import get_context

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.progress import say
from zerostream.serving.link import Host, LinkedService
from zerostream.serving.service import BaseService, Service


def run_in_front(service: BaseService, front: Callable[[BaseService], object], *own: socket.socket) -> None:
    """Call `front` with a service to use, and return when it does. The sockets in `own` are for it alone.

    On Linux it runs in a fork, which needs the models only to check requests. It is passed SIGTERM, and is stopped as
    by Ctrl-C if this process is, or dies. Elsewhere forking is unsafe, and it runs here.
    """
    takes_signals = threading.current_thread() is threading.main_thread()
    if not (sys.platform == "linux" and isinstance(service, Service) and takes_signals):
        front(service)
        return
    (ours, theirs), service.public = socket.socketpair(), True

    def forked() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to both
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        ours.close()
        linked = LinkedService(service.workloads, theirs, service.slots, service.queue)
        linked.on_lost = lambda: os.kill(os.getpid(), signal.SIGUSR1)
        try:
            with suppress(KeyboardInterrupt):
                front(linked)
        except ZerostreamError as error:
            say(f"zerostream: {error}")
            sys.exit(1)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one does not wait
        process.terminate()

    (process := get_context("fork").Process(target=forked, name="zerostream-web")).start()
    for held in (theirs, *own):
        held.close()
    Host(service, ours)
    before = signal.signal(signal.SIGTERM, drain)
    try:
        with suppress(KeyboardInterrupt):
            process.join()
            if process.exitcode not in (0, -signal.SIGTERM):
                raise RunError("The web server has stopped.")
    finally:
        signal.signal(signal.SIGTERM, before)
        with suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        process.join()
