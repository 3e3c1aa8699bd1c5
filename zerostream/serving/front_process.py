"""A web server in a process of its own, so that it and the scheduler each have an interpreter to themselves."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import get_context

import torch

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.handle import SIGNAL_SECONDS
from zerostream.core.progress import say
from zerostream.serving.link import Host, LinkedService
from zerostream.serving.service import BaseService, Service

MAX_PIPELINE_PROCESSES = 4


def run_in_front(service: BaseService, front: Callable[[BaseService], object], *own: socket.socket) -> None:
    """Call `front` with a service to use, and return when it does. The sockets in `own` are for it alone.

    On Linux it runs in a fork, which needs the models only to check requests. It is passed SIGTERM, and is stopped as
    by Ctrl-C if this process is, or dies. Elsewhere forking is unsafe, and it runs here.
    """
    takes_signals = threading.current_thread() is threading.main_thread()
    if not (sys.platform == "linux" and isinstance(service, Service) and takes_signals):
        front(service)
        return
    service.public = True
    ours, theirs = ([end] for end in socket.socketpair())
    if "transcription" in service.workloads:  # there may be calls
        for _ in range(min(MAX_PIPELINE_PROCESSES, max(1, cores() // 4))):
            to_scheduler, to_front = _fork_for_pipelines(service, [*own, *ours, *theirs])
            ours.append(to_scheduler)
            theirs.append(to_front)

    def forked() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to both
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        _close(ours)
        linked = LinkedService(service.workloads, theirs[0], service.slots, service.queue, theirs[1:])
        linked.link.on_lost = lambda: os.kill(os.getpid(), signal.SIGUSR1)
        try:
            with suppress(KeyboardInterrupt):
                front(linked)
        except ZerostreamError as error:
            say(f"zerostream: {error}")
            sys.exit(1)
        finally:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it is ending already

    def drain(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one does not wait
        process.terminate()

    (process := get_context("fork").Process(target=forked, name="zerostream-web")).start()
    _close([*theirs, *own])
    for pipe in ours:
        Host(service, pipe)
    before = signal.signal(signal.SIGTERM, drain)
    try:
        with suppress(KeyboardInterrupt):
            while process.is_alive():
                process.join(SIGNAL_SECONDS)
            if process.exitcode not in (0, -signal.SIGTERM):
                raise RunError("The web server has stopped.")
    finally:
        signal.signal(signal.SIGTERM, before)
        with suppress(OSError):
            ours[0].shutdown(socket.SHUT_RDWR)
        process.join()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fork_for_pipelines(service: Service, inherited: list[socket.socket]) -> tuple[socket.socket, socket.socket]:
    """Returns the scheduler's end of a pipe from it, and the web server's end of one to it. It ends with the latter."""
    (schedulers, to_scheduler), (fronts, from_front) = socket.socketpair(), socket.socketpair()

    def forked() -> None:
        for kind in (signal.SIGINT, signal.SIGTERM):  # they may go to a whole group, which has yet to drain
            signal.signal(kind, signal.SIG_IGN)
        _close([schedulers, fronts, *inherited])
        torch.set_num_threads(1)  # a fork has none of OpenMP's other threads
        Host(LinkedService(service.workloads, to_scheduler, None, None), from_front).closed.wait()

    get_context("fork").Process(target=forked, name="zerostream-pipelines").start()
    _close([to_scheduler, from_front])
    return schedulers, fronts


def _close(held: Iterable[socket.socket]) -> None:
    for each in held:
        each.close()
