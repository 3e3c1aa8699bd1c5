"""A job while the scheduler has it."""

from __future__ import annotations

import time
from collections.abc import Generator, Hashable, Sequence
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

from optim import Tally
from zerostream.core import clock
from zerostream.core.events import Delivery, Ending, Status, Step
from zerostream.core.handle import Handle
from zerostream.core.receipt import Receipt
from zerostream.serving.jobs import Job, StreamJob
from zerostream.serving.load import LoadMeter
from zerostream.serving.runner import Run, Runner

SETUP_MESSAGES = {
    "upload": "Preparing the model…",
    "kernel": "Preparing Triton kernels…",
    "compile": "Compiling an AOTI package. This happens once and can take a minute…",
}
HORIZON = 3.0
"""Seconds. Listeners who are nearer than this to running dry come first. All other jobs take turns."""
SHARE = 0.2
"""Of the GPU's time, what a job that is no stream is sure of, however many listeners are running dry."""
READING_SECONDS = 0.05
"""How long a step's output lasts, where it is not played."""


class Task:
    """Any job: its generator is advanced an event at a time, in a context of its own that holds its tally and clock."""

    waiting = False
    batch: Hashable | None = None
    width = 1
    """The most tasks of its batch that are stepped together."""
    pace: LoadMeter | None = None
    """Where it has a listener to keep fed."""
    resume_at = 0.0
    """It is not stepped before this time."""
    opening = False
    """Its next step only sets it up."""

    def __init__(
        self, job: Job, runner: Runner, handle: Handle, slots: int, background: bool = False, queue: int | None = None
    ) -> None:
        self.job, self.runner, self.handle, self.slots, self.background = job, runner, handle, slots, background
        self.queue, self.admitted = queue, False
        self.clock, self.tally = clock.Clock(), Tally(on_setup=partial(_announce, self.handle))
        self.arrived = self.stepped = time.perf_counter()
        """When it came, and when its latest step ended."""
        self.delivered = self.retries = 0
        self._owed_from = 0.0
        self.finished = False
        self.error: BaseException | None = None
        self.after: Sequence[Task] = ()
        """It ran out of memory, and is not admitted again until one of these has left."""
        self._running: tuple[Context, Generator[Any, None, None]] | None = None

    @property
    def deadline(self) -> float:
        """The task with the earliest is stepped next."""
        return 0.0 if time.perf_counter() >= self._owed_from else self.stepped + HORIZON

    def mark(self, start: float, end: float) -> None:
        """It has been stepped."""
        self.stepped, self._owed_from = end, max(self._owed_from, start) + (end - start) / SHARE

    @property
    def restartable(self) -> bool:
        return not self.delivered

    @staticmethod
    def step(group: Sequence[Any]) -> None:
        """Advance each of `group`, setting its `finished` or its `error` if it ends."""
        for task in group:
            try:
                task._advance()
            except StopIteration:
                task.finished = True
            except BaseException as error:  # even a SystemExit is that job's alone
                task.error = error

    def take_input(self) -> None:
        self.handle.inbox.clear()

    def cancel(self) -> None:
        self.finished = True

    def close(self) -> None:
        """Let go of all that it holds on the device. A later step starts it again."""
        running, self._running = self._running, None
        if running and hasattr(running[1], "close"):
            running[0].run(running[1].close)

    def _advance(self) -> None:
        if self._running is None:
            context = Context()
            context.run(clock.ACTIVE.set, self.clock)
            context.run(self.tally.adopt)
            self._running = context, context.run(self.job.run, self.runner)
        event = self._running[0].run(next, self._running[1])
        if not isinstance(event, Step):
            self.delivered += not isinstance(event, Status)
            self.handle.put(event)


def _announce(handle: Handle, kind: str) -> None:
    """Not a method, or a task and its tally would hold each other, and its chunks, until a full collection."""
    if kind in SETUP_MESSAGES:
        handle.put(Status(SETUP_MESSAGES[kind]))


class StreamTask(Task):
    """One request, as a session of its engine."""

    job: StreamJob
    deadline = 0.0
    """When its listener runs dry. Those who already have take turns, so a slow stream starves no other."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.run: Run | None = None
        self._dry_at, self._repeatable, self._made = 0.0, False, 0
        self._step_seconds = self.runner.workload.step_seconds or READING_SECONDS
        self._sent: list[Any] = []

    @property
    def waiting(self) -> bool:  # type: ignore[override]
        return self.run is not None and self.run.session.waiting

    @property
    def resume_at(self) -> float:  # type: ignore[override]
        return self.run.session.resume_at if self.run else 0.0

    @property
    def opening(self) -> bool:  # type: ignore[override]
        return self.run is None

    def mark(self, start: float, end: float) -> None:
        self.stepped, self.deadline = end, min(max(self._dry_at, end), end + HORIZON)

    @property
    def restartable(self) -> bool:
        return self._repeatable or not self.delivered

    @staticmethod
    def step(group: Sequence[StreamTask]) -> None:
        try:
            if group[0].run is None:
                return group[0]._open()
            happened = group[0].runner.step([task.run for task in group if task.run])
        except BaseException as error:
            happened = [[error]] * len(group)
        steps = 0
        for task, events in zip(group, happened, strict=True):
            for event in events:
                if isinstance(event, Step):
                    steps += 1
                else:
                    task._route(event)
        if pace := group[0].pace:
            pace.made += steps * group[0]._step_seconds

    def take_input(self) -> None:
        """Input is kept, to be sent again if the session has to start again."""
        while self.run and self.handle.inbox and self.error is None:
            self._sent.append(self.handle.inbox.popleft())
            try:
                with self.tally.active():
                    self.run.session.send(self._sent[-1])
            except Exception as error:
                self.error = error

    def cancel(self) -> None:
        run = self.run or self._new_run()
        self._route(self.runner.receipt(run, run.session.ending() if self.run else Ending("cancelled")))

    def close(self) -> None:
        run, self.run = self.run, None
        self.handle.inbox.extendleft(reversed(self._sent))
        self._sent, self._made, self.batch, self.pace = [], 0, None, None
        if run:
            self.runner.close(run)

    def _new_run(self) -> Run:
        queue_ms = (time.perf_counter() - self.arrived) * 1e3
        return Run(self.tally, request=self.job.request, options=self.job.options, clock=self.clock, queue_ms=queue_ms)

    def _open(self) -> None:
        self.tally = Tally(
            on_setup=partial(_announce, self.handle), used=self.tally.used
        )  # nothing of a failed start is counted
        run = self._new_run()
        self.runner.open(run)
        self.run, self._repeatable = run, run.engine.repeatable
        switches, key = str(run.options), run.session.batch
        self.pace = self.runner.paces[switches, key is None]
        if key is not None:
            self.batch, self.width = (self.runner, switches, key), getattr(run.session, "width", self.slots)
        if run.path:  # if it starts again, it must make the same chunks
            self.job = replace(self.job, request=run.session.request)

    def _route(self, event: Any) -> None:
        if isinstance(event, Delivery):
            self._made += 1
            if self._made > self.delivered:  # or it was sent before the session started again
                self.delivered += 1
                self._dry_at = max(self._dry_at, time.perf_counter()) + event.chunk.steps * self._step_seconds
                self.handle.put(event)
        elif isinstance(event, BaseException):
            self.error = event
        else:
            self.handle.put(event)
            self.finished = isinstance(event, Receipt)
