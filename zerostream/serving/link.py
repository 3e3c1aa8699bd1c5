"""A service across a pipe, so that a web server and the scheduler each have an interpreter to themselves.

Each message of the `transport` is led by its job's number.
"""

from __future__ import annotations

import logging
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from socket import socket
from typing import Any

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.handle import Handle
from zerostream.core.pipeline import Pipeline
from zerostream.core.workload import Workload
from zerostream.serving.jobs import Job
from zerostream.serving.service import BaseService
from zerostream.serving.transport import Channel, apply, orders

log = logging.getLogger(__name__)


class Link:
    """The callers' end of `pipe`. Its jobs are run by the `Host` at the other end."""

    def __init__(self, pipe: socket) -> None:
        self.open: dict[int, Handle] = {}
        self._held: set[int] = set()
        """The jobs that have been told to wait for their readers."""
        self._numbers, self._posting, self.lost = count(), threading.Lock(), False
        self.on_lost: Callable[[], None] = lambda: None
        self._channel = Channel(pipe)
        self._channel.start(self._take, self._closed)

    def launch(self, job: Job, handle: Handle, terms: Mapping[str, Any]) -> None:
        packed = pickle.dumps(job)  # here, so that a job that cannot cross fails alone
        with self._posting:
            if self.lost:
                raise _stopped()
            self.open[number := next(self._numbers)] = handle
            handle.wake = partial(self._post, number)
            self._channel.send((number, "start", packed, terms))

    def _post(self, number: int) -> None:
        with self._posting:
            if handle := self.open.get(number):  # or it has ended meanwhile
                for message in orders(handle):
                    self._channel.send((number, *message))
                if (stalled := handle.stalled) != (number in self._held):
                    self._held ^= {number}
                    self._channel.send((number, "hold", stalled))

    def _take(self, number: int, method: str, value: Any) -> None:
        handle = self.open[number]
        if method == "finish":
            with self._posting:
                del self.open[number]
                self._held.discard(number)
        apply(handle, method, value)
        if handle.stalled:
            self._post(number)

    def _closed(self) -> None:
        with self._posting:
            handles, self.open, self.lost = self.open, {}, True
        for handle in handles.values():
            handle.finish(_stopped())
        self.on_lost()


class LinkedService(BaseService):
    """Checks requests, and sends them down `pipe`. A busy pipeline goes down one of `others`, or else runs here."""

    def __init__(
        self,
        workloads: Mapping[str, Workload],
        pipe: socket,
        slots: int | None,
        queue: int | None,
        others: Sequence[socket] = (),
    ) -> None:
        super().__init__(workloads, slots, queue)
        self.link, self._others = Link(pipe), [Link(other) for other in others]

    def _launch(self, job: Job, handle: Handle, **terms: Any) -> None:
        if not (isinstance(job, Pipeline) and job.busy):
            self.link.launch(job, handle, terms)
        elif others := [link for link in self._others if not link.lost]:
            min(others, key=lambda link: len(link.open)).launch(job, handle, terms)
        else:
            self._run_pipeline(job, handle)


class Host:
    """Runs on `service` what comes down `pipe`, and cancels it all when that closes."""

    def __init__(self, service: BaseService, pipe: socket) -> None:
        self.closed = threading.Event()
        self.service, self.relays, self.channel = service, dict[int, _Relay](), Channel(pipe)
        self.channel.start(self._take, self._closed)

    def _take(self, number: int, method: str, *arguments: Any) -> None:
        if method == "start":
            self.relays[number] = started = _Relay(self, number)
            try:
                self.service._launch(pickle.loads(arguments[0]), started, **arguments[1])
            except Exception as error:
                started.finish(error)
        elif relay := self.relays.get(number):
            apply(relay, method, *arguments)

    def _closed(self) -> None:
        for relay in list(self.relays.values()):
            relay.cancel()
        self.closed.set()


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
