"""Pipelines: jobs that are made of other jobs. Each is an async function over its children's handles."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any, ClassVar, TypeVar

from optim import Options
from zerostream.core.handle import Handle
from zerostream.core.requests import Request
from zerostream.core.state import Priority
from zerostream.core.workload import Workload

StartChild = Callable[[str, Request, Options | None, Priority, float], Handle]
T = TypeVar("T")


class Scope:
    """A pipeline's way to its caller and to the service. Its children are cancelled when it is, and when it ends."""

    def __init__(self, handle: Handle, workloads: Mapping[str, Workload], start: StartChild) -> None:
        self.workloads, self._handle, self._start = workloads, handle, start
        self._children: set[Handle] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()

    @property
    def cancelled(self) -> bool:
        return self._handle.cancelled

    @property
    def stalled(self) -> bool:
        """The caller has fallen far behind."""
        return self._handle.stalled

    @property
    def has_messages(self) -> bool:
        return bool(self._handle.inbox)

    def start(
        self,
        workload: str,
        request: Request,
        options: Options | None,
        priority: Priority = Priority.LIVE,
        deadline: float = 0,
    ) -> Handle:
        """A child is never refused. `deadline` is when its first chunk is wanted, by `time.perf_counter`."""
        self._children = {child for child in self._children if not child.done.is_set()}
        self._children.add(child := self._start(workload, request, options, priority, deadline))
        if self.cancelled:
            child.cancel()
        return child

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that is cancelled with the children. If it fails, the pipeline does."""

        def ended(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._handle.fail(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    def put(self, event: Any) -> None:
        """Give the caller an event."""
        self._handle.put(event)

    async def room(self) -> None:
        """Wait until the caller is no longer far behind."""
        while self.stalled and not self.cancelled:
            await self._changed.wait()

    async def emit(self, event: Any) -> None:
        self.put(event)
        await self.room()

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
        for task in self._tasks:
            task.cancel()


class Pipeline(ABC):
    """Plain data, like any job. It runs beside the service, so on ZeroGPU all of it is one GPU call."""

    workload: str
    request: Any
    busy: ClassVar[bool] = False
    """It keeps a core at work, so a server runs it in another process than the scheduler's."""

    @property
    def reserves(self) -> tuple[str, ...]:
        """The workloads of which it must be sure of a slot at once. With none, it queues as a request does."""
        return ()

    @abstractmethod
    def gpu_seconds(self, workload: Workload) -> float: ...

    @abstractmethod
    async def serve(self, scope: Scope) -> None:
        """Emit the events, and last the receipt. All pipelines share one event loop, so it must not block.

        Once it is cancelled its children end, with their receipts, and it has a moment to give its own.
        """
