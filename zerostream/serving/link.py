"""A service across a pipe, so that a web server and the scheduler each have an interpreter to themselves.

A message is a job's number, and the name and arguments of a method to call on its handle at the other end.
"""

from __future__ import annotations

import logging
import pickle
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from queue import SimpleQueue
from socket import MSG_WAITALL, socket
from typing import Any

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.handle import Handle
from zerostream.core.workload import Workload
from zerostream.serving.jobs import Job
from zerostream.serving.service import BaseService, Service

log = logging.getLogger(__name__)


class _End:
    """Sending never waits, and what gathers while the last write is under way goes in one."""

    def __init__(self, pipe: socket) -> None:
        self._pipe, self._outbox = pipe, SimpleQueue[tuple[Any, ...]]()
        self.send = self._outbox.put

    def start(self, take: Callable[..., None], closed: Callable[[], None]) -> None:
        threading.Thread(target=self._write, name="zerostream-link-out", daemon=True).start()
        threading.Thread(target=self._read, args=(take, closed), name="zerostream-link-in", daemon=True).start()

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                messages = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
                packed = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
                self._pipe.sendall(len(packed).to_bytes(8))
                self._pipe.sendall(packed)

    def _read(self, take: Callable[..., None], closed: Callable[[], None]) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    for message in pickle.loads(self._exactly(int.from_bytes(self._exactly(8)))):
                        take(*message)
        finally:
            closed()

    def _exactly(self, size: int) -> bytes:
        """In one call where possible: after each, this thread waits its turn for a busy interpreter."""
        content = b""
        while len(content) < size:
            if not (piece := self._pipe.recv(size - len(content), MSG_WAITALL)):
                raise EOFError
            content += piece
        return content


class LinkedService(BaseService):
    """The callers' end. Requests are checked here, and run by the `Host` at the other end of `pipe`."""

    def __init__(self, workloads: Mapping[str, Workload], pipe: socket, slots: int | None, queue: int | None) -> None:
        super().__init__(workloads, slots, queue)
        self._open: dict[int, Handle] = {}
        self._numbers, self._posting, self._lost = count(), threading.Lock(), False
        self._end = _End(pipe)
        self._end.start(self._take, self._closed)

    def _launch(self, job: Job, handle: Handle) -> None:
        packed = pickle.dumps(job)  # here, so that a job that cannot cross fails alone
        with self._posting:
            if self._lost:
                raise _stopped()
            self._open[number := next(self._numbers)] = handle
            handle.wake = partial(self._post, number)
            self._end.send((number, "start", packed))

    def _post(self, number: int) -> None:
        with self._posting, suppress(KeyError, IndexError):  # it may end meanwhile
            handle = self._open[number]
            while handle.inbox:
                self._end.send((number, "send", handle.inbox.popleft()))
            self._end.send((number, "cancel") if handle.cancelled else (number, "hold", handle.stalled))

    def _take(self, number: int, method: str, value: Any) -> None:
        if method == "finish":
            return self._open.pop(number).finish(value)
        (handle := self._open[number]).put(value)
        if handle.stalled:
            self._post(number)

    def _closed(self) -> None:
        with self._posting:
            handles, self._open, self._lost = self._open, {}, True
        for handle in handles.values():
            handle.finish(_stopped())


class Host:
    """The GPU's end: runs on `service` what comes down `pipe`, and cancels it all when that closes."""

    def __init__(self, service: Service, pipe: socket) -> None:
        self.service, self.relays, self.end = service, dict[int, _Relay](), _End(pipe)
        self.end.start(self._take, self._closed)

    def _take(self, number: int, method: str, *arguments: Any) -> None:
        if method == "start":
            self.relays[number] = started = _Relay(self, number)
            try:
                self.service._launch(pickle.loads(*arguments), started)
            except Exception as error:
                started.finish(error)
        elif relay := self.relays.get(number):
            getattr(relay, method)(*arguments)

    def _closed(self) -> None:
        for relay in list(self.relays.values()):
            relay.cancel()


class _Relay(Handle):
    """Stands for a caller's handle, and keeps no events."""

    stalled = False

    def __init__(self, host: Host, number: int) -> None:
        super().__init__()
        self._host, self._number, self._send = host, number, host.end.send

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
