"""One caller's request or socket: its body, its reply, and its line in the log."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from zerostream.core.handle import Handle
from zerostream.core.receipt import Receipt
from zerostream.frontends.http.backend import Backend
from zerostream.frontends.http.bodies import parse
from zerostream.frontends.http.errors import HttpError, log
from zerostream.frontends.http.wire import EVENT_STREAM, event, new_id

T = TypeVar("T")
LEFT = 499
"""In the log, as in nginx's, the status of a caller who left."""


class Call:
    def __init__(self, backend: Backend, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        self.backend, self.settings, self.route, self.id = backend, backend.settings, route, new_id("req_")
        self.scope, self.receive, self._send = scope, receive, send
        self.handles: dict[Handle, str] = {}
        """Of its streams, with their workloads. They are cancelled if it leaves."""
        self.tasks: set[asyncio.Task[None]] = set()
        """A socket's responses or contexts."""
        self.facts: dict[str, Any] = {}
        """For the log, so nothing that a caller wrote."""
        self.status: int | None = None
        self.left = False
        self.admitted = True
        """It has given the key, or needs none."""
        self._work: set[asyncio.Task[Any]] = set()
        self._begun = time.perf_counter()
        self._sending: float | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        """A socket is not, between its streams."""
        return self.scope["type"] == "http" or bool(self.tasks)

    def streamed(self, limit: int) -> Request:
        """The request, whose body is read as it comes. After that, a caller who leaves cancels its streams."""
        size, seconds, begun = 0, self.settings.body_seconds, asyncio.get_running_loop().time()
        too_large = HttpError(413, "too_large", f"The body is too large: the limit is {limit / 1e6:g} MB.")
        if int(dict(self.scope["headers"]).get(b"content-length", 0)) > limit:
            raise too_large

        async def receive() -> Message:
            nonlocal size
            allowed = seconds * (1 + size // 1_000_000)
            try:
                async with asyncio.timeout_at(begun + allowed):
                    message = await self.receive()
            except TimeoutError as error:
                raise HttpError(408, "timeout", f"The body took over {allowed:g} s.") from error
            if message["type"] != "http.request":
                raise ConnectionResetError
            if (size := size + len(message.get("body", b""))) > limit:
                raise too_large
            if not message.get("more_body"):
                self._watcher = asyncio.create_task(self._watch())
            return message

        return Request(self.scope, receive)

    async def read(self, limit: int | None = None) -> Request:
        """The request, with its body in memory."""
        await (request := self.streamed(limit or self.settings.max_bytes)).body()
        return request

    async def json(self) -> Any:
        return parse(await (await self.read()).body())

    async def unless_left(self, work: Coroutine[Any, Any, T]) -> T:
        """`work` is cancelled if the caller leaves."""
        self._work.add(task := asyncio.create_task(work))
        if self.left:
            task.cancel()
        try:
            await asyncio.wait([task])
        finally:
            self._work.discard(task)
            task.cancel()
        if task.cancelled():
            raise ConnectionResetError
        return task.result()

    async def respond(self, response: Response) -> None:
        response.headers["x-request-id"] = self.id
        await response(self.scope, self.receive, self.send)

    async def stream(self, pieces: AsyncIterator[bytes], media_type: str, headers: Mapping[str, str]) -> None:
        """The status waits for the first piece, which may be empty: only then is it known that the stream runs."""
        first = await anext(pieces, b"")
        headers = {
            "content-type": media_type,
            "cache-control": "no-store",
            "x-accel-buffering": "no",
            "x-request-id": self.id,
            **headers,
        }
        written = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": 200, "headers": written})
        last = b""
        try:
            await self.send({"type": "http.response.body", "body": first, "more_body": True})
            async for piece in pieces:
                if piece:
                    await self.send({"type": "http.response.body", "body": piece, "more_body": True})
        except Exception as error:
            if media_type != EVENT_STREAM or self.left:
                raise
            last = event({"error": self.failed(error).to_json()})
        await self.send({"type": "http.response.body", "body": last})

    async def send(self, message: Message) -> None:
        if self.left:
            raise ConnectionResetError
        if self.status is None:
            self.status = message.get("status", 101)
        self._sending = time.perf_counter()
        try:
            await self._send(message)
        except OSError as error:
            self.leave()
            raise ConnectionResetError from error
        self._sending = None

    @asynccontextmanager
    async def attended(self) -> AsyncIterator[None]:
        """Ends the call quietly if its caller leaves or stops reading. A timer for each piece would cost more."""
        try:
            async with asyncio.timeout(None) as stall:
                self._check_reader(stall)
                yield
        except (ConnectionResetError, TimeoutError):
            self.leave()
        except asyncio.CancelledError:  # Ray's way to say that the caller left
            self.leave()
            raise
        finally:
            self._close()

    def failed(self, error: Exception) -> HttpError:
        """What to tell the caller, who has not yet been told."""
        told = self.backend.explain(error)
        self.facts["error"] = told.code
        self.backend.metrics.errors(told.code).inc()
        return told

    def note(self, receipt: Receipt) -> None:
        self.facts.update(queue_ms=receipt.queue_ms, stop=receipt.stop_reason, weights=receipt.weights)
        if receipt.skipped:
            self.facts["skipped"] = ",".join(receipt.skipped)

    def leave(self) -> None:
        self.left = True
        for task in self._work:
            task.cancel()
        while self.handles:
            self.handles.popitem()[0].cancel()

    def _check_reader(self, stall: asyncio.Timeout) -> None:
        left = self.settings.stalled_seconds - (time.perf_counter() - self._sending if self._sending else 0)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_reader, stall)
        else:
            stall.reschedule(0)
            self.backend.hang_up(self.scope)

    def _close(self) -> None:
        status = LEFT if self.status is None or (self.left and self.status != 101) else self.status
        # Each refers back to the call. Left to the collector, a thousand calls would stop every stream for 0.1 s.
        for pending in (self._watcher, self._timer):
            if pending:
                pending.cancel()
        self._watcher = self._timer = None
        self.leave()
        self.backend.metrics.requests(self.route, status).inc()
        facts = "".join(f" {name}={value}" for name, value in self.facts.items())
        took = (time.perf_counter() - self._begun) * 1e3
        log.info("%s %s %s %d ms=%.1f%s", self.id, self.scope.get("method", "WS"), self.route, status, took, facts)

    async def _watch(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.leave()
