"""A request of the service's, as a route starts and reads it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from zerostream.core.events import Delivery, Step
from zerostream.core.receipt import Receipt
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import draining
from zerostream.serving.jobs import Job
from zerostream.serving.service import BaseService, Switches

MAX_UNGATHERED_STREAMS, GATHER_SECONDS = 8, 0.025
"""Among more streams, tokens gather for this long: a write for each would keep the web server too busy."""


async def start(call: Call, workload: str, parameters: Mapping[str, Any]) -> ServedStream:
    asked = time.perf_counter()
    return ServedStream(call, await check(call, workload, parameters), asked)


async def check(call: Call, workload: str, parameters: Mapping[str, Any]) -> Job:
    """`parameters` may also hold `use`."""
    given, service = {name: value for name, value in parameters.items() if value is not None}, call.backend.service
    use = given.pop("use", call.settings.use)
    if call.settings.path:
        given.setdefault("path", call.settings.path)
    service.refuse_if_full(workload)
    asked = workload, given, use, call.backend.shared
    if workload == "transcription":  # an upload cannot be sent to another process, and FFmpeg needs none
        return await call.unless_left(asyncio.to_thread(_job, service, *asked))
    return await call.unless_left(call.backend.checkers.run(_job, *asked))


def _job(service: BaseService, workload: str, given: Mapping[str, Any], use: Switches, shared: bool) -> Job:
    return service.job(workload, given, use, shared=shared)


class ServedStream:
    receipt: Receipt
    """Set when the chunks end, unless the route cancelled them."""

    def __init__(self, call: Call, job: Job, asked: float) -> None:
        if call.left:
            raise ConnectionResetError
        self.request, self._workload, self._call, self._asked = job.request, job.workload, call, asked
        weights = call.backend.workload(job.workload).serving(job.request).weights
        self.headers = {"x-zerostream-seed": str(job.request.seed), "x-zerostream-weights": weights}
        self._coalesce = job.workload == "text"  # audio's chunks are large already
        self.handle = call.backend.service.start(job)
        call.handles[self.handle] = job.workload

    async def batches(self) -> AsyncIterator[list[Any]]:
        """The chunks. Tokens that are ready come together: a busy server then writes less often, and catches up."""
        call, backend, handle, first = self._call, self._call.backend, self.handle, True
        counter = backend.metrics.steps(self._workload)
        try:
            async for happened in handle:
                if not (chunks := self._ready(happened)):
                    continue
                if first:
                    first, waited = False, time.perf_counter() - self._asked
                    backend.metrics.first_chunk_seconds(self._workload).observe(waited)
                    call.facts.setdefault("first_chunk_ms", f"{waited * 1e3:.1f}")
                counter.inc(steps := sum(chunk.steps for chunk in chunks))
                call.facts["steps"] = call.facts.get("steps", 0) + steps
                yield chunks
                if self._coalesce and backend.service.running > MAX_UNGATHERED_STREAMS and not handle.done.is_set():
                    await asyncio.sleep(GATHER_SECONDS)
            if receipt := handle.receipt:
                self.receipt = receipt
                backend.metrics.queue_seconds(self._workload).observe(receipt.queue_ms / 1e3)
                call.note(receipt)
            if handle.cancelled and handle in call.handles:
                raise draining()  # the service stopped it, and what was cut short must not pass for a whole reply
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._call.handles.pop(self.handle, None)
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
