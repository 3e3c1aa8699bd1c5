"""The messages by which a handle in one process stands for a job in another, and the two ways that they travel.

A message is the name of a `Handle` method with its arguments: `send`, `cancel` and `hold` go to the job, and `put` and
`finish` come back. Between two lasting processes they travel on a `Channel`. A ZeroGPU call yields what comes back, and
gets the rest through an `Inbox`.
"""

from __future__ import annotations

import copy
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from socket import MSG_WAITALL, SHUT_RD, socket
from typing import Any, TypeVar

from zerostream.core import threads
from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.handle import Handle

J = TypeVar("J")
Message = tuple[Any, ...]
HEADER_BYTES = 8
POLL_SECONDS = 0.01
LINGER_SECONDS = 0.001
"""How long a busy channel lets messages gather. Waking its writer for each would cost the sender more than the rest."""


def orders(handle: Handle) -> Iterator[Message]:
    """What a caller's handle has been told since it was last asked."""
    with suppress(IndexError):
        while True:
            yield "send", handle.inbox.popleft()
    if handle.cancelled:
        yield ("cancel",)


def apply(handle: Handle, method: str, *arguments: Any) -> None:
    getattr(handle, method)(*arguments)


@dataclass(frozen=True)
class Failure:
    """`finish` with an error, as a GPU call yields it: raising it would retire a warm worker."""

    message: str
    kind: type[ZerostreamError] = RunError


def framed(content: Any) -> bytes:
    packed = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    return len(packed).to_bytes(HEADER_BYTES) + packed


def receive(pipe: socket) -> Any:
    """The next thing that was `framed`. Raises `EOFError` once the other end has closed."""

    def exactly(size: int) -> bytes:  # in one call where possible: after each, a thread waits its turn to run
        content = b""
        while len(content) < size:
            if not (piece := pipe.recv(size - len(content), MSG_WAITALL)):
                raise EOFError
            content += piece
        return content

    return pickle.loads(exactly(int.from_bytes(exactly(HEADER_BYTES))))


class Channel:
    """Sending never waits, and what gathers while the last write is under way goes in one."""

    def __init__(self, pipe: socket) -> None:
        self._pipe, self._outbox = pipe, SimpleQueue[Message]()
        self.send = self._outbox.put

    def start(self, take: Callable[..., None], closed: Callable[[], None]) -> None:
        threading.Thread(target=self._write, name="zerostream-link-out", daemon=True).start()
        threads.start("zerostream-link-in", partial(self._read, take, closed), self._stop_reading)

    def _stop_reading(self) -> None:
        with suppress(OSError):
            self._pipe.shutdown(SHUT_RD)

    def _write(self) -> None:
        outbox, written = self._outbox, 0.0
        with suppress(OSError):
            while True:
                self._pipe.sendall(framed([outbox.get(), *(outbox.get() for _ in range(outbox.qsize()))]))
                before, written = written, time.perf_counter()
                if written - before < 2 * LINGER_SECONDS:
                    time.sleep(LINGER_SECONDS)

    def _read(self, take: Callable[..., None], closed: Callable[[], None]) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    for message in receive(self._pipe):
                        take(*message)
        finally:
            closed()


@dataclass(frozen=True)
class Inbox:
    """A private file to which a job's caller appends messages.

    ZeroGPU pickles a call's arguments, and reuses workers that were forked before the call existed. So a pipe would not
    reach the job, but the path of a file does.
    """

    file: Path

    def attached_to(self, job: J) -> J:
        """A copy of `job` with this as its `inbox`. It is still the job that a GPU function expects."""
        job = copy.copy(job)
        object.__setattr__(job, "inbox", self)
        return job

    def post(self, handle: Handle) -> None:
        """The caller's end."""
        with self.file.open("r+b") as file:
            file.seek(0, 2)
            file.writelines(map(pickle.dumps, orders(handle)))

    def forward(self, handle: Handle) -> None:
        """The job's end: tell `handle` the same, until it is done."""

        def follow() -> None:
            with file:
                while not handle.done.is_set():
                    start = file.tell()
                    try:
                        apply(handle, *pickle.load(file))
                    except (EOFError, pickle.UnpicklingError):  # nothing new, or half of it
                        file.seek(start)
                        handle.done.wait(POLL_SECONDS)

        file = self.file.open("rb")
        threading.Thread(target=follow, name="zerostream-inbox", daemon=True).start()
