"""One caller's request or socket: the streams that it starts, its reply, and its line in the log."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, get_origin

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from zerostream.core.events import Delivery, Step
from zerostream.core.parameters import describe
from zerostream.core.receipt import Receipt
from zerostream.frontends.http.errors import HttpError, draining, log
from zerostream.frontends.http.fields import Fields
from zerostream.frontends.http.wire import EVENT_STREAM, event, new_id
from zerostream.serving.jobs import Job

if TYPE_CHECKING:
    from zerostream.frontends.http.api import Api

LEFT = 499
"""In the log, as in nginx's, the status of a caller who left."""
CROWD, GATHER_SECONDS = 8, 0.025
"""Among more streams, tokens gather for this long: a write for each would keep the web server too busy."""
KINDS = {str: str, bool: bool, int: float, float: float, dict: dict}
RENAMED = {"text", "prompt", "speaker", "instruct", "model", "speed", "reference_text"}
"""The parameters that the protocols have their own way to give."""


class Run:
    """A stream of the service's, as a route reads it."""

    receipt: Receipt
    """Set when the chunks end, unless the route cancelled them."""

    def __init__(self, call: Call, job: Job, asked: float) -> None:
        self.request, self._workload, self._call, self._asked = job.request, job.workload, call, asked
        weights = call.api.workload(job.workload).serving(job.request).weights
        self.headers = {"x-zerostream-seed": str(job.request.seed), "x-zerostream-weights": weights}
        self._coalesce = job.workload == "text"  # audio's chunks are large already
        self.handle = call.api.service.start(job)
        call.runs.add(self)
        call.api.metrics.add("active_streams", 1, workload=self._workload)

    async def batches(self) -> AsyncIterator[list[Any]]:
        """The chunks. Tokens that are ready come together: a busy server then writes less often, and catches up."""
        call, metrics, first = self._call, self._call.api.metrics, True
        try:
            async for happened in self.handle:
                if not (chunks := self._ready(happened)):
                    continue
                if first:
                    first, waited = False, time.perf_counter() - self._asked
                    metrics.observe("first_chunk_seconds", waited, workload=self._workload)
                    call.facts.setdefault("first_chunk_ms", f"{waited * 1e3:.1f}")
                steps = sum(chunk.steps for chunk in chunks)
                metrics.add("steps_total", steps, workload=self._workload)
                call.facts["steps"] = call.facts.get("steps", 0) + steps
                yield chunks
                if self._coalesce and call.api.service.running > CROWD and not self.handle.done.is_set():
                    await asyncio.sleep(GATHER_SECONDS)
            if receipt := self.handle.receipt:
                self.receipt = receipt
                metrics.observe("queue_seconds", receipt.queue_ms / 1e3, workload=self._workload)
                call.note(receipt)
            if self.handle.cancelled and self in call.runs:
                raise draining()  # the service stopped it, and what was cut short must not pass for a whole reply
        finally:
            self.cancel()

    def cancel(self) -> None:
        if self in self._call.runs:
            self._call.runs.remove(self)
            self._call.api.metrics.add("active_streams", -1, workload=self._workload)
            if not self.handle.done.is_set():
                self.handle.cancel()

    def _ready(self, happened: Any) -> list[Any]:
        chunks = []
        with suppress(Exception):  # the handle raises it again, once these chunks have been sent
            while happened is not None and not isinstance(happened, Step):
                if isinstance(happened, Delivery):
                    chunks.append(happened.chunk)
                happened = self.handle.get(0) if self._coalesce else None
        return chunks


class Call:
    def __init__(self, api: Api, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        self.api, self.settings, self.route, self.id = api, api.settings, route, new_id("req_")
        self.scope, self.receive, self._send = scope, receive, send
        self.runs: set[Run] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        """A socket's responses or contexts."""
        self.facts: dict[str, Any] = {}
        """For the log, so nothing that a caller wrote."""
        self.status: int | None = None
        self.left = False
        self._begun = time.perf_counter()
        self._sending: float | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        """A socket is not, between its streams."""
        return self.scope["type"] == "http" or bool(self.tasks)

    async def read(self, limit: int | None = None) -> Request:
        """The request, with its body in memory. From then on, a caller who leaves cancels its streams."""
        limit, body, more = limit or self.settings.max_bytes, bytearray(), True
        too_large = HttpError(413, "too_large", f"The body is too large: the limit is {limit / 1e6:g} MB.")
        if int(dict(self.scope["headers"]).get(b"content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self.settings.body_seconds):
                while more:
                    if (message := await self.receive())["type"] != "http.request":
                        raise ConnectionResetError
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
                    if len(body) > limit:
                        raise too_large
        except TimeoutError as error:
            raise HttpError(408, "timeout", f"The body took over {self.settings.body_seconds:g} s.") from error
        self._watcher = asyncio.create_task(self._watch())

        async def replay() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        return Request(self.scope, replay)

    async def fields(self) -> Fields:
        return Fields.parse(await (await self.read()).body())

    def own(self, workload: str, fields: Fields) -> dict[str, Any]:
        """Take zerostream's own settings. None of them is a file, as a caller must not name the server's."""
        parameters: Any = self.api.workload(workload).parameters
        kinds = (
            {each.name: KINDS.get(get_origin(each.type) or each.type) for each in describe(parameters)}
            if parameters
            else {}
        )
        return {
            name: fields.take(name, kind)
            for name, kind in {**kinds, "use": str}.items()
            if kind and name in fields.left and name not in RENAMED
        }

    async def start(self, workload: str, parameters: Mapping[str, Any]) -> Run:
        """`parameters` may also hold `use`."""
        asked, given = time.perf_counter(), {name: value for name, value in parameters.items() if value is not None}
        use = given.pop("use", self.settings.use)
        if self.settings.path and workload in ("speech", "text"):
            given.setdefault("path", self.settings.path)
        self.api.service.refuse_if_full(workload)
        # Checking may read a voice, or a whole model on its first request.
        job = await asyncio.to_thread(self.api.service.job, workload, given, use)
        if self.left:
            raise ConnectionResetError
        return Run(self, job, asked)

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
        loop, limit = asyncio.get_running_loop(), self.settings.stalled_seconds
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            left = limit - (time.perf_counter() - self._sending if self._sending else 0)
            if left > 0:
                timer = loop.call_later(left, check)
            else:
                stall.reschedule(0)

        timer = loop.call_later(limit, check)
        try:
            async with asyncio.timeout(None) as stall:
                yield
        except (ConnectionResetError, TimeoutError):
            self.leave()
        except asyncio.CancelledError:  # Ray's way to say that the caller left
            self.leave()
            raise
        finally:
            timer.cancel()
            self._close()

    def failed(self, error: Exception) -> HttpError:
        """What to tell the caller, who has not yet been told."""
        told = self.api.explain(error)
        self.facts["error"] = told.code
        self.api.metrics.add("errors_total", code=told.code)
        return told

    def note(self, receipt: Receipt) -> None:
        self.facts.update(queue_ms=receipt.queue_ms, stop=receipt.stop_reason, weights=receipt.weights)
        if receipt.skipped:
            self.facts["skipped"] = ",".join(receipt.skipped)

    def leave(self) -> None:
        self.left = True
        for run in list(self.runs):
            run.cancel()

    def _close(self) -> None:
        status = LEFT if self.status is None or (self.left and self.status != 101) else self.status
        if self._watcher:
            self._watcher.cancel()
        self.leave()
        self.api.metrics.add("requests_total", route=self.route, status=status)
        facts = "".join(f" {name}={value}" for name, value in self.facts.items())
        took = (time.perf_counter() - self._begun) * 1e3
        log.info("%s %s %s %d ms=%.1f%s", self.id, self.scope.get("method", "WS"), self.route, status, took, facts)

    async def _watch(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.leave()
