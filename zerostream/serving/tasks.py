"""A job while the scheduler has it."""

from __future__ import annotations

import time
from collections.abc import Generator, Hashable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from optim import Options, Tally
from zerostream.core import clock
from zerostream.core.errors import RunError
from zerostream.core.events import Delivery, Ending, Status, Step
from zerostream.core.handle import Handle
from zerostream.core.receipt import Receipt
from zerostream.core.state import Priority, State
from zerostream.serving import builder
from zerostream.serving.jobs import Job, StreamJob
from zerostream.serving.load import LoadMeter
from zerostream.serving.runner import PackageNeeded, Run, Runner

SETUP_MESSAGES = {
    "upload": "Preparing the model…",
    "kernel": "Preparing Triton kernels…",
    "compile": "Compiling an AOTI package. This happens once and can take a minute…",
}
HORIZON = 3.0
"""Seconds. Listeners who are nearer than this to running dry come first. All other jobs take turns."""
OVERDUE = 0.08
"""Seconds. A promised stream keeps its deadline until it delivers, but never counts as more overdue than this. So the
turns of calls go oldest first and before other new streams, and starve nobody."""
MARGIN = 0.12 + OVERDUE
"""Seconds. A chunk takes several steps, so a listener is due this long before running dry."""
SHARE = 0.2
"""Of the GPU's time, what a job that is no stream is sure of, however many listeners are running dry."""
READING_SECONDS = 0.05
"""How long a step's output lasts, where it is not played."""
READING_MARGIN = 0.25
"""Seconds of such output that are all due at once: a model that reads it, as speech does, is some words behind."""


@dataclass(frozen=True)
class Terms:
    """On which a job is scheduled."""

    slots: int
    queue: int | None = None
    """It is refused if more than this many are held back by the load."""
    priority: Priority = Priority.LIVE
    deadline: float = 0.0
    """When its first chunk is wanted, by `time.perf_counter`."""
    compiles_apart: bool = False
    """A package that it lacks is built by another process."""
    idle_unload: float | None = None
    """If no job follows it within this many seconds, the device is emptied."""


class SetupWatch:
    """Hears of each piece of a task's set-up before it begins.

    It is not the task itself, or that and its tally would hold each other, and its chunks, until a full collection.
    """

    def __init__(self, handle: Handle, compiles_apart: bool) -> None:
        self.handle, self.compiles_apart = handle, compiles_apart
        self.obstacle: str | None = None
        """Why a package that is still missing cannot be had. The block then runs as it is, and the receipt says why."""
        self.built: set[Options] = set()

    def __call__(self, kind: str) -> None:
        if kind == "compile" and self.obstacle:
            raise RunError(self.obstacle)
        if kind in SETUP_MESSAGES:
            self.handle.put(Status(SETUP_MESSAGES[kind]))
        if kind == "compile" and self.compiles_apart:
            raise PackageNeeded


class Task:
    """Any job: its generator is advanced an event at a time, in a context of its own that holds its tally and clock."""

    batch: Hashable | None = None
    width = 1
    """The most tasks of its batch that are stepped together."""
    meter: LoadMeter | None = None
    """Where it has a listener to keep fed."""
    resume_at = 0.0
    """It is not stepped before this time."""

    def __init__(self, job: Job, runner: Runner, handle: Handle, terms: Terms) -> None:
        self.job, self.runner, self.handle, self.terms, self.state = job, runner, handle, terms, State.QUEUED
        self.error: BaseException | None = None
        """Why it has ended, if it has failed."""
        apart = terms.compiles_apart and not getattr(job, "compiles", False) and builder.can_build(runner)
        self.setup = SetupWatch(handle, apart)
        self.clock, self.tally = clock.Clock(), Tally(on_setup=self.setup)
        self.arrived = self.stepped = time.perf_counter()
        """When it came, and when its latest step ended."""
        self.delivered = self.retries = 0
        self._owed_from = 0.0
        self.after: Sequence[Task] = ()
        """It ran out of memory, and is not admitted again until one of these has left."""
        self._running: tuple[Context, Generator[Any, None, None]] | None = None

    @property
    def deadline(self) -> float:
        """The task with the earliest is stepped next."""
        return 0.0 if time.perf_counter() >= self._owed_from else self.stepped + HORIZON

    @property
    def restartable(self) -> bool:
        return not self.delivered

    def compile_apart(self, needed: PackageNeeded) -> None:
        """Off the scheduler's thread, before it starts again."""
        request, options = needed.run or (self.job.request, getattr(self.job, "options", None))
        try:
            if options is None or options in self.setup.built:
                raise RunError("the process that compiles did not build it: run zerostream compile")
            self.setup.built.add(options)
            builder.build(self.runner, request, options, lambda: self.state is State.PREPARING)
        except Exception as error:
            self.setup.obstacle = str(error)

    def start(self) -> None:
        self.state, self.after = State.RUNNING, ()

    def end(self, error: BaseException | None = None) -> None:
        self.state, self.error = State.ENDED, error

    @staticmethod
    def step(group: Sequence[Any]) -> None:
        for task in group:
            try:
                task._advance()
            except StopIteration:
                task.end()
            except BaseException as error:  # even a SystemExit is that job's alone
                task.end(error)

    def mark(self, start: float, end: float) -> None:
        """It has been stepped."""
        self.stepped, self._owed_from = end, max(self._owed_from, start) + (end - start) / SHARE
        self.refresh()

    def refresh(self) -> None:
        """For one that has a slot: take its input, and see whether it can go on."""
        self.handle.inbox.clear()
        if self.state is not State.ENDED:
            self.state = State.WAITING_FOR_READER if self.handle.stalled else State.RUNNING

    def cancel(self) -> None:
        self.end()

    def close(self) -> None:
        """Let go of all that it holds on the device. It can then be started again."""
        running, self._running = self._running, None
        if running and hasattr(running[1], "close"):
            running[0].run(running[1].close)

    def _deliver(self, event: Any) -> None:
        self.delivered += 1
        self.handle.put(event)
        if self.setup.compiles_apart and not self.restartable:
            self.setup.obstacle = "a server does not compile in mid-stream: run zerostream compile"

    def _advance(self) -> None:
        if self._running is None:
            context = Context()
            context.run(clock.ACTIVE.set, self.clock)
            context.run(self.tally.adopt)
            self._running = context, context.run(self.job.run, self.runner)
        event = self._running[0].run(next, self._running[1])
        if isinstance(event, Status):
            self.handle.put(event)
        elif not isinstance(event, Step):
            self._deliver(event)


class StreamTask(Task):
    """One request, as a session of its engine."""

    job: StreamJob
    deadline = 0.0
    """Shortly before its listener runs dry. Those who already have take turns, so a slow stream starves no other."""

    def __init__(self, job: StreamJob, runner: Runner, handle: Handle, terms: Terms) -> None:
        super().__init__(job, runner, handle, terms)
        self.run: Run | None = None
        self._dry_at, self._repeatable, self._made = terms.deadline, False, 0
        self._step_seconds = runner.workload.step_seconds or READING_SECONDS
        self._sent: list[Any] = []

    @property
    def restartable(self) -> bool:
        return self._repeatable or not self.delivered

    def start(self) -> None:
        super().start()
        self.tally = Tally(on_setup=self.tally.on_setup, used=self.tally.used)  # nothing of a failed start is counted
        try:
            self.runner.open(run := self._new_run())
        except BaseException as error:
            return self.end(error)
        self.run, self._repeatable = run, run.engine.repeatable
        switches, key = str(run.options), run.session.batch
        self.meter = self.runner.loads[switches, key is None]
        if key is not None:
            self.batch, self.width = (self.runner, switches, key), getattr(run.session, "width", self.terms.slots)

    @staticmethod
    def step(group: Sequence[StreamTask]) -> None:
        try:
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
        if meter := group[0].meter:
            meter.made += steps * group[0]._step_seconds

    def mark(self, start: float, end: float) -> None:
        soonest = max(self.terms.deadline, end - OVERDUE) if self.terms.priority is Priority.PROMISED else end
        soonest += self.run.session.slack if self.run else 0
        if not self.runner.workload.step_seconds:
            due = max(self._dry_at - READING_MARGIN, soonest)
        elif self.delivered and self._dry_at > soonest:
            due = self._dry_at - MARGIN
        else:
            due = soonest
        self.stepped, self.deadline = end, min(due, end + HORIZON)
        self.refresh()

    def refresh(self) -> None:
        if self.run is None or self.state is State.ENDED:
            return
        session, inbox = self.run.session, self.handle.inbox
        while inbox:
            self._sent.append(inbox.popleft())  # to be sent again, if the session has to start again
            try:
                with self.tally.active():
                    session.send(self._sent[-1])
            except Exception as error:
                return self.end(error)
        self.resume_at = session.resume_at
        if session.waiting:
            self.state = State.WAITING_FOR_INPUT
        else:
            self.state = State.WAITING_FOR_READER if self.handle.stalled else State.RUNNING

    def cancel(self) -> None:
        run = self.run or self._new_run()
        self._route(self.runner.receipt(run, run.session.ending() if self.run else Ending("cancelled")))

    def close(self) -> None:
        run, self.run = self.run, None
        self.handle.inbox.extendleft(reversed(self._sent))
        self._sent, self._made, self.batch, self.meter = [], 0, None, None
        if run:
            self.runner.close(run)

    def _new_run(self) -> Run:
        queue_ms = (time.perf_counter() - self.arrived) * 1e3
        return Run(self.tally, request=self.job.request, options=self.job.options, clock=self.clock, queue_ms=queue_ms)

    def _route(self, event: Any) -> None:
        if isinstance(event, Delivery):
            self._made += 1
            if self._made > self.delivered:  # or it was sent before the session started again
                self._dry_at = max(self._dry_at, time.perf_counter()) + event.chunk.steps * self._step_seconds
                self._deliver(event)
        elif isinstance(event, BaseException):
            self.end(event)
        else:
            self.handle.put(event)
            if isinstance(event, Receipt):
                self.end()
