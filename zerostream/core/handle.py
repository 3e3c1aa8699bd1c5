"""A caller's end of a job: its events come out, and its input and its cancellation go in."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from typing import Any

from zerostream.core import threads
from zerostream.core.errors import RequestError
from zerostream.core.events import Delivery, Step
from zerostream.core.parameters import END
from zerostream.core.receipt import Receipt

MAX_MESSAGES = 1_000_000
"""Sent and not yet taken, each counted by its length."""
SIGNAL_SECONDS = 0.25
"""The longest that a main thread may wait at a time. A GPU's libraries put the signals' handlers back with SA_RESTART,
and after that neither Ctrl-C nor SIGTERM ends a wait."""


class Handle:
    """Iterate it, with `for` or `async for`: a failure is raised, and a stream ends with its `Receipt`.

    `send` and `cancel` never wait, and can be called from any thread. Leaving a `with` block cancels.
    """

    def __init__(self, read_ahead: int = 1024) -> None:
        self.cancelled = False
        self.receipt: Receipt | None = None
        self.error: BaseException | None = None
        self.done = threading.Event()
        """The job has ended and let go of its slot. Its events may still be unread."""
        self.inbox: deque[Any] = deque()
        self.wake: Callable[[], object] = lambda: None
        """Tells whoever runs the job that something here has changed."""
        self.check: Callable[[Any], Any] = lambda message: message
        self.on_finish: Callable[[Handle], None] = lambda handle: None
        self._events: deque[Any] = deque()
        self._changed = threading.Condition()
        self._waiters: list[asyncio.Future[None]] = []
        self.read_ahead, self._unread, self._unsent = read_ahead, 0, 0
        self._source: AsyncIterable[Any] | None = None
        self._feeding: asyncio.Task[None] | None = None

    # The caller's side.

    def send(self, message: Any) -> None:
        """More input, such as a piece of text or `END`. What is sent to a job that has ended is dropped.

        A message that the workload refuses is a `RequestError` here, and the job goes on.
        """
        message = self.check(message)
        self._unsent = (self._unsent if self.inbox else 0) + (len(message) + 1 if isinstance(message, str) else 1)
        if self._unsent > MAX_MESSAGES:
            self.fail(RequestError("The input is too long: far more was sent than the request can take."))
        elif not self.done.is_set():
            self.inbox.append(message)
            self.wake()

    def cancel(self) -> None:
        """Stop at the next step. A stream's events still end with a receipt, for what was made."""
        self.cancelled = True
        self.wake()

    def fail(self, error: BaseException) -> None:
        """Cancel, and have the reader get `error`."""
        if not self.done.is_set():
            self.error = self.error or error
        self.cancel()

    def feed(self, pieces: Iterable[Any] | AsyncIterable[Any]) -> None:
        """Send `pieces` as they come, and then `END`. An async source runs in the caller's loop, or the reader's."""
        if isinstance(pieces, AsyncIterable):
            self._source = pieces
            with suppress(RuntimeError):
                self._start_feeding(asyncio.get_running_loop())
        else:
            threads.start("zerostream-input", lambda: self._feed(pieces), may_block=True)

    def get(self, timeout: float | None = None) -> Any:
        """The next event, a `Step` if none comes in time, or None at the end."""
        if (source := self._source) is not None:
            self._source = None
            threads.start("zerostream-input", lambda: asyncio.run(self._feed_async(source)), may_block=True)
        with self._changed:
            seconds = SIGNAL_SECONDS if timeout is None else timeout
            while not self._changed.wait_for(lambda: self._events or self.done.is_set(), seconds):
                if timeout is not None:
                    return Step()
            return self._take()

    def __iter__(self) -> Handle:
        return self

    def __next__(self) -> Any:
        if (event := self.get()) is None:
            raise StopIteration
        return event

    def __aiter__(self) -> Handle:
        return self

    async def __anext__(self) -> Any:
        loop = asyncio.get_running_loop()
        self._start_feeding(loop)
        while True:
            with self._changed:
                if self._events or self.done.is_set():
                    if (event := self._take()) is None:
                        raise StopAsyncIteration
                    return event
                self._waiters.append(waiter := loop.create_future())
            await waiter

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *failure: object) -> None:
        self.cancel()

    # The side of whoever runs the job.

    @property
    def stalled(self) -> bool:
        """The job is far ahead of its reader."""
        return self._unread >= self.read_ahead

    def put(self, event: Any) -> None:
        with self._changed:
            if isinstance(event, Delivery):
                self._unread += event.chunk.steps
            elif isinstance(event, Receipt):
                self.receipt = event
            self._events.append(event)
            self._notify()

    def finish(self, error: BaseException | None = None) -> None:
        self.on_finish(self)
        with self._changed:
            self.error = self.error or error
            self.inbox.clear()
            self.done.set()
            self._notify()
        if self._feeding is not None:
            _soon(self._feeding.get_loop(), self._feeding.cancel)

    def _take(self) -> Any:
        if not self._events:
            if self.error is not None:
                raise self.error
            return None
        event, stalled = self._events.popleft(), self.stalled
        if isinstance(event, Delivery):
            self._unread -= event.chunk.steps
            if stalled:
                self.wake()
        return event

    def _notify(self) -> None:
        self._changed.notify_all()
        while self._waiters:
            waiter = self._waiters.pop()
            _soon(waiter.get_loop(), _resolve, waiter)

    def _feed(self, pieces: Iterable[Any]) -> None:
        try:
            for piece in pieces:
                self.send(piece)
                if self.cancelled or self.done.is_set():
                    return
            self.send(END)
        except Exception as error:
            self.fail(error)

    def _start_feeding(self, loop: asyncio.AbstractEventLoop) -> None:
        if (source := self._source) is not None:
            self._source, self._feeding = None, loop.create_task(self._feed_async(source))

    async def _feed_async(self, pieces: AsyncIterable[Any]) -> None:
        try:
            async for piece in pieces:
                self.send(piece)
                if self.cancelled or self.done.is_set():
                    return
            self.send(END)
        except asyncio.CancelledError:  # its loop is closing, and the job would wait for ever
            self.cancel()
            raise
        except Exception as error:
            self.fail(error)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _soon(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: object) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(call, *args)
