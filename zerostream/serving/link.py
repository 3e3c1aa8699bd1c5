"""A service across a pipe, so that a web server and the scheduler each have an interpreter to themselves.

Each message of the `transport` is led by its job's number.
"""

from __future__ import annotations

import logging
import pickle
import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from socket import socket
from typing import Any

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.handle import Handle
from zerostream.core.workload import Workload
from zerostream.serving.jobs import Job
from zerostream.serving.service import BaseService, Service
from zerostream.serving.transport import Channel, apply, orders

log = logging.getLogger(__name__)


class LinkedService(BaseService):
    """The callers' end. Requests are checked here, and run by the `Host` at the other end of `pipe`."""

    def __init__(self, workloads: Mapping[str, Workload], pipe: socket, slots: int | None, queue: int | None) -> None:
        super().__init__(workloads, slots, queue)
        self._open: dict[int, Handle] = {}
        self._numbers, self._posting, self._lost = count(), threading.Lock(), False
        self.on_lost: Callable[[], None] = lambda: None
        self._channel = Channel(pipe)
        self._channel.start(self._take, self._closed)

    def _launch(self, job: Job, handle: Handle) -> None:
        packed = pickle.dumps(job)  # here, so that a job that cannot cross fails alone
        with self._posting:
            if self._lost:
                raise _stopped()
            self._open[number := next(self._numbers)] = handle
            handle.wake = partial(self._post, number)
            self._channel.send((number, "start", packed))

    def _post(self, number: int) -> None:
        with self._posting:
            if handle := self._open.get(number):  # or it has ended meanwhile
                for message in (*orders(handle), ("hold", handle.stalled)):
                    self._channel.send((number, *message))

    def _take(self, number: int, method: str, value: Any) -> None:
        handle = self._open.pop(number) if method == "finish" else self._open[number]
        apply(handle, method, value)
        if handle.stalled:
            self._post(number)

    def _closed(self) -> None:
        with self._posting:
            handles, self._open, self._lost = self._open, {}, True
        for handle in handles.values():
            handle.finish(_stopped())
        self.on_lost()


class Host:
    """The GPU's end: runs on `service` what comes down `pipe`, and cancels it all when that closes."""

    def __init__(self, service: Service, pipe: socket) -> None:
        self.service, self.relays, self.channel = service, dict[int, _Relay](), Channel(pipe)
        self.channel.start(self._take, self._closed)

    def _take(self, number: int, method: str, *arguments: Any) -> None:
        if method == "start":
            self.relays[number] = started = _Relay(self, number)
            try:
                self.service._launch(pickle.loads(*arguments), started)
            except Exception as error:
                started.finish(error)
        elif relay := self.relays.get(number):
            apply(relay, method, *arguments)

    def _closed(self) -> None:
        for relay in list(self.relays.values()):
            relay.cancel()


class _Relay(Handle):
    """Stands for a caller's handle, and keeps no events."""

    stalled = False

    def __init__(self, host: Host, number: int) -> None:
        super().__init__()
        self._host, self._number, self._send = host, number, host.channel.send

    def hold(self, stalled: bool) -> None:
        self.stalled = stalled
        self.wake()

    def put(self, event: Any) -> None:
        self._send((self._number, "put", event))

    def finish(self, error: BaseException | None = None) -> None:
        super().finish(error)
        if (error := self.error) is not None and not isinstance(error, ZerostreamError):  # it might not be picklable
            log.error("A job failed", exc_info=error)
            error = RunError(f"The request failed ({type(error).__name__}). The server's log has more.")
        if self._host.relays.pop(self._number, None):
            self._send((self._number, "finish", error))


def _stopped() -> RunError:
    return RunError("The process that runs the models has stopped.")
