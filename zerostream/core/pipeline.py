"""Pipelines: jobs that are made of other jobs. Each is an async function over its children's handles."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from optim import Options
from zerostream.core.handle import Handle
from zerostream.core.requests import Request
from zerostream.core.state import Priority
from zerostream.core.workload import Workload

StartChild = Callable[[str, Request, Options, Priority, float], Handle]


class Scope:
    """A pipeline's way to its caller and to the service. Its children are cancelled when it is, and when it ends."""

    def __init__(self, handle: Handle, workloads: Mapping[str, Workload], start: StartChild) -> None:
        self.workloads, self._handle, self._start = workloads, handle, start
        self._children: set[Handle] = set()
        self._changed = asyncio.Event()

    @property
    def cancelled(self) -> bool:
        return self._handle.cancelled

    def start(
        self, workload: str, request: Request, options: Options, priority: Priority = Priority.LIVE, deadline: float = 0
    ) -> Handle:
        """A child is never refused. `deadline` is when its first chunk is wanted, by `time.perf_counter`."""
        self._children = {child for child in self._children if not child.done.is_set()}
        self._children.add(child := self._start(workload, request, options, priority, deadline))
        if self.cancelled:
            child.cancel()
        return child

    async def emit(self, event: Any) -> None:
        """Give the caller an event, and wait if it has fallen far behind."""
        self._handle.put(event)
        while self._handle.stalled and not self.cancelled:
            await self._changed.wait()

    async def messages(self) -> AsyncIterator[Any]:
        """What the caller sends, until it cancels."""
        while not self.cancelled:
            if self._handle.inbox:
                yield self._handle.inbox.popleft()
            else:
                await self._changed.wait()

    def notice(self) -> None:
        """The handle has been told something."""
        if self.cancelled:
            self.close()
        self._changed.set()
        self._changed.clear()

    def close(self) -> None:
        for child in self._children:
            child.cancel()


class Pipeline(ABC):
    """Plain data, like any job. It runs beside the service, so on ZeroGPU all of it is one GPU call."""

    workload: str
    request: Any

    @abstractmethod
    def gpu_seconds(self, workload: Workload) -> float: ...

    @abstractmethod
    async def serve(self, scope: Scope) -> None:
        """Emit the events, and last the receipt. All pipelines share one event loop, so it must not block.

        Once it is cancelled its children end, with their receipts, and it has a moment to give its own.
        """
