"""The service, of which every front end is a thin client."""

from __future__ import annotations

import inspect
import math
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from optim import Options, Store
from optim.cache import Cache
from zerostream.core.errors import Overloaded, RequestError
from zerostream.core.handle import Handle
from zerostream.core.parameters import OPEN, describe
from zerostream.core.pipeline import Pipeline, Scope
from zerostream.core.requests import Request, as_request_error
from zerostream.core.state import Priority
from zerostream.core.workload import Workload
from zerostream.serving import pipelines, scheduler
from zerostream.serving.jobs import Job, StreamJob, job_for
from zerostream.serving.runner import Placement, Runner, default_options
from zerostream.serving.tasks import READING_SECONDS, StreamTask, Task, Terms
from zerostream.serving.transport import Inbox

Switches = str | Iterable[str] | Options | None
QUEUE = 64
READ_AHEAD_SECONDS = 60
"""A stream that is this far ahead of its reader waits for it."""


class BaseService(ABC):
    """Checks requests where the caller is. A subclass runs them: here, or behind a GPU call."""

    public = False
    """Callers may come at any time, so no compile may hold the scheduler's thread."""

    def __init__(self, workloads: Mapping[str, Workload], slots: int | None, queue: int | None) -> None:
        if (slots is not None and slots < 1) or (queue is not None and queue < 0):
            raise RequestError("There must be at least one slot, and a queue of 0 or more.")
        self.workloads, self.slots, self.queue = workloads, slots, queue
        self._handles: dict[Handle, tuple[str, ...]] = {}
        self._taken, self._counting = Counter[str](), threading.Lock()

    def submit(self, workload: str, parameters: Mapping[str, Any] | Request, options: Switches = None) -> Handle:
        """Check a request and start it. A parameter that can be streamed in may be an iterable, async or not."""
        pieces, model = None, workload in self.workloads and self.workloads[workload].parameters
        if model and not isinstance(parameters, Request):
            for name in (each.name for each in describe(model) if each.streamed):
                value = parameters.get(name)
                if isinstance(value, Iterable | AsyncIterable) and not isinstance(value, str | bytes | dict):
                    pieces, parameters = value, {**parameters, name: OPEN}
        handle = self.start(self.job(workload, parameters, options))
        if pieces is not None:
            handle.feed(pieces)
        return handle

    def job(
        self, workload: str, parameters: Mapping[str, Any] | Request, options: Switches = None, *, shared: bool = False
    ) -> Job:
        """The checking half of `submit`, which may read files and load a model. `start` never waits.

        A front end passes `shared` if its callers share the GPU, and `auto` then means the batched path.
        """
        if workload not in self.workloads:
            raise RequestError(f"Unknown workload {str(workload)[:40]!r}: choose from {', '.join(self.workloads)}.")
        served = self.workloads[workload]
        if not isinstance(options, Options):
            with as_request_error():
                options = default_options(served) if options is None else Options.parse(options)
        request = parameters if isinstance(parameters, Request) else _checked(served, parameters)
        return job_for(workload, served, replace(request, shared=True) if shared else request, options)

    def start(self, job: Job | Pipeline) -> Handle:
        """Raises `Overloaded`, at once, if the workload's slots and queue are all taken."""
        reserved = job.reserves if isinstance(job, Pipeline) else ()
        return self._admit(job, reserved or (job.workload,), self._launch, queues=not reserved)

    def start_child(
        self, workload: str, request: Request, options: Options | None, priority: Priority, deadline: float
    ) -> Handle:
        """For a pipeline, which has a place already."""
        launch = partial(self._launch, queue=None, priority=priority, deadline=deadline)
        return self._admit(self.job(workload, request, options), (), launch)

    def _admit(
        self, job: Any, names: tuple[str, ...], launch: Callable[[Job, Handle], None], queues: bool = True
    ) -> Handle:
        """`names` are the workloads whose slots it counts against."""
        workload = self.workloads[job.workload]
        handle = Handle(math.ceil(READ_AHEAD_SECONDS / (workload.step_seconds or READING_SECONDS)))
        with self._counting:
            for name in names:
                self.refuse_if_full(name, queues)
            self._handles[handle] = names
            self._taken.update(names)
        handle.on_finish = self._forget
        handle.check = getattr(job, "message", None) or partial(workload.message, job.request)
        try:
            launch(job, handle)
        except BaseException:
            self._forget(handle)
            raise
        return handle

    def refuse_if_full(self, workload: str, queues: bool = True) -> None:
        """`start` does this too. A busy front end calls it first, to save checking a request that has no place."""
        if workload in self.workloads and (queue := self.queue if queues else 0) is not None:
            ahead = self._taken[workload]
            if ahead >= self._slots(self.workloads[workload]) + queue:
                raise Overloaded(f"The server is busy: {ahead} {workload} requests are ahead. Try again shortly.")

    @property
    def running(self) -> int:
        """The jobs that have started and not ended, queued ones included."""
        return len(self._handles)

    def close(self) -> None:
        """Cancel every job."""
        for handle in list(self._handles):
            handle.cancel()

    def gpu_seconds(self, job: Job) -> int:
        return math.ceil(job.gpu_seconds(self._workload(job)))

    @abstractmethod
    def _launch(self, job: Job, handle: Handle, **terms: Any) -> None:
        """`terms` are those of its `Terms` that are not the usual ones."""

    def _run_pipeline(self, job: Pipeline, handle: Handle) -> None:
        pipelines.launch(job, Scope(handle, self.workloads, self.start_child), handle)

    def _workload(self, job: Job) -> Workload:
        return self.workloads[job.workload].serving(job.request)

    def _slots(self, workload: Workload) -> int:
        return min(workload.slots, self.slots or workload.slots)

    def _forget(self, handle: Handle) -> None:
        with self._counting:
            if handle in self._handles:
                self._taken.subtract(self._handles.pop(handle))


class Service(BaseService):
    """Runs jobs on this process's device. A workload has up to `slots` at once, and up to `queue` more wait.

    After `idle_unload` seconds with no job, all that is on the device is dropped, and the next job puts it back.
    """

    def __init__(
        self,
        workloads: Mapping[str, Workload],
        dtype: str | None = None,
        store: Store | None = None,
        *,
        slots: int | None = None,
        queue: int | None = QUEUE,
        idle_unload: float | None = None,
    ) -> None:
        super().__init__(workloads, slots, queue)
        self.idle_unload = checked_idle_seconds(idle_unload)
        self.dtype, self.store = dtype, store or Store()
        self.runners: Cache[Workload, Runner] = Cache()

    def run(self, job: Job, pulse: float | None = None) -> Generator[Any, None, None]:
        """The job's events. Closing the generator cancels the job at its next step.

        With `pulse`, a `Step` is also yielded after that many quiet seconds, for a caller that can stop only then.
        """
        handle = self.start(job)
        try:
            if isinstance(inbox := getattr(job, "inbox", None), Inbox):
                inbox.forward(handle)
            while (event := handle.get(pulse)) is not None:
                yield event
        finally:
            handle.cancel()
            handle.done.wait(2)  # the step in hand ends before the platform takes the GPU back

    def _launch(self, job: Any, handle: Handle, **terms: Any) -> None:
        if isinstance(job, Pipeline):
            return self._run_pipeline(job, handle)
        workload = self._workload(job)
        runner = self.runners.get(workload, lambda: Runner(workload, Placement.choose(self.dtype), self.store))
        kind: type[Task] = StreamTask if getattr(type(job), "run", None) is StreamJob.run else Task
        usual = Terms(self._slots(workload), self.queue, idle_unload=self.idle_unload, compiles_apart=self.public)
        scheduler.shared().add(kind(job, runner, handle, replace(usual, **terms)))


def checked_idle_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= threading.TIMEOUT_MAX:
        raise RequestError("The idle seconds before unloading must be more than 0.")
    return seconds


def _checked(workload: Workload, given: Mapping[str, Any]) -> Request:
    try:
        return workload.request(**given)
    except TypeError:
        known = inspect.signature(workload.request).parameters
        if unknown := [name for name in given if name not in known]:
            raise RequestError(f"Unknown parameter {str(unknown[0])[:40]!r}: choose from {', '.join(known)}.") from None
        raise
