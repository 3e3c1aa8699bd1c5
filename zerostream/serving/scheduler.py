"""The scheduler: one thread that owns the GPU, admits jobs to slots, and interleaves them step by step.

It is one lasting thread because grad mode, CUDA streams and cuDNN's plans all belong to a thread.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter, deque
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter

import torch

from optim import hardware
from zerostream.core import collector, threads
from zerostream.core.errors import Overloaded, RunError
from zerostream.core.state import Priority, State
from zerostream.serving.residency import Residency
from zerostream.serving.runner import PackageNeeded, Runner
from zerostream.serving.tasks import Task

log = logging.getLogger(__name__)

MAX_RETRIES = 8
"""After running out of memory. Each retry evicts twice as much as the last."""
MAX_LOAD = 0.7
"""The share of its time that the scheduler promises to listeners. The rest is for starting streams, and for jitter."""
ALWAYS_ADMITTED = 8
"""Streams of one model. A machine that cannot feed even these does better to share itself than to make them wait."""
REFUSAL_DELAY = 0.5
"""Seconds. A burst is not refused before the cost of a full batch is known."""
STARTS = 16
"""Between two steps, so that a burst does not hold up those who are listening."""


class Scheduler:
    def __init__(self) -> None:
        self.residency = Residency()
        self.queued: list[Task] = []
        self.active: list[Task] = []
        """Those that have a slot, whether they are running or waiting."""
        self._arrivals: deque[Task] = deque()
        self._prepared: deque[Task] = deque()
        self._changed: deque[Task] = deque()
        """Those whose handles have been told something."""
        self._wake, self._stopping = threading.Event(), False
        self._last: list[Task] = []
        self._ended = 0.0
        self._resume_at: float | None = None
        """When the first of those who pace themselves can go on."""
        self._unload_at: float | None = None
        """When to empty the device, if there is no job then."""
        threads.start("zerostream-gpu", self._serve, self.stop)

    def add(self, task: Task) -> None:
        task.handle.wake = partial(self._notice, weakref.ref(task))
        self._arrivals.append(task)
        if not task.runner.loaded:
            self._prepare(task, task.runner.load)
        self._wake.set()

    def stop(self) -> None:
        """Cancel everything, and end the thread."""
        self._stopping = True
        self._wake.set()

    def _prepare(self, task: Task, work: Callable[[], None]) -> None:
        def prepare() -> None:
            try:
                work()
            except Exception as error:
                task.handle.fail(error)
            else:
                self._prepared.append(task)
            self._wake.set()

        threads.start("zerostream-prepare", prepare)

    def _notice(self, held: weakref.ref[Task]) -> None:
        if task := held():
            self._changed.append(task)
            self._wake.set()

    @torch.no_grad()
    def _serve(self) -> None:
        while self.active or self.queued or self._arrivals or not self._stopping:
            self._wake.clear()
            try:
                stepped = self._turn()
            except Exception as error:  # a fault here, or a broken device: no caller may be left waiting
                log.exception("The scheduler failed")
                for task in (*self.active, *self.queued):
                    task.end(error)
                    task.handle.finish(error)
                self.active, self.queued, self._last, stepped = [], [], [], False
            if not (stepped or self._stopping):
                until = self._resume_at if self.active or self.queued else self._unload_at
                self._wake.wait(until and until - time.perf_counter())

    def _turn(self) -> bool:
        changed = [self._changed.popleft() for _ in range(len(self._changed))]
        while self._arrivals:  # after that, so that all of those have arrived
            self.queued.append(task := self._arrivals.popleft())
            changed.append(task)
        for task in (*self.active, *self.queued) if self._stopping else changed:
            if task.state is not State.ENDED:
                self._attend(task)
        while self._prepared:
            if (task := self._prepared.popleft()).state is State.PREPARING:
                task.state = State.QUEUED
        timed = [task for task in self._last if task.clock.timing and task.state is State.RUNNING]
        admitted = not timed and self._admit()
        if group := timed or self._choose():
            self._step(group)
        else:
            self._last = []
        if not (self.active or self.queued) and self._unload_at and time.perf_counter() > self._unload_at:
            self._unload_at = None
            self._evict(jobs=sys.maxsize)
        return bool(admitted or group)

    def _attend(self, task: Task) -> None:
        if task.handle.cancelled or self._stopping:
            task.cancel()
        elif task.state not in (State.PREPARING, State.QUEUED):
            task.refresh()
        self._settle(task)

    def _admit(self) -> bool:
        """Start those who have a slot and can be kept fed. Too many who wait for the latter are refused."""
        if not self.queued:
            return False
        taken, load, started = Counter(map(attrgetter("runner"), self.active)), _load(self.active), 0
        held = Counter[Runner]()
        ready = (task for task in self.queued if task.state is State.QUEUED and task.runner.loaded)
        for task in sorted(ready, key=attrgetter("terms.priority", "terms.deadline")):
            terms = task.terms
            if taken[task.runner] >= task.runner.slots(terms.slots):
                continue
            if task.after and not any(other.state in (State.QUEUED, State.ENDED) for other in task.after):
                continue
            if terms.priority is Priority.LIVE and load > MAX_LOAD and taken[task.runner] >= ALWAYS_ADMITTED:
                held[task.runner] += 1
                waited = time.perf_counter() - task.arrived > REFUSAL_DELAY and not task.delivered
                if waited and terms.queue is not None and held[task.runner] > terms.queue:
                    self.queued.remove(task)
                    task.end()
                    task.handle.finish(Overloaded("The server is busy: more streams would run dry. Try again shortly."))
                continue
            self._start(task)
            taken[task.runner] += task.state not in (State.PREPARING, State.QUEUED, State.ENDED)
            load += task.meter.load if task.meter and terms.priority <= Priority.LIVE else 0
            if (started := started + 1) == STARTS:
                break
        return started > 0

    def _start(self, task: Task) -> None:
        self.queued.remove(task)
        if self.active:
            task.clock.crowded = self.active[0].clock.crowded = True
        self.active.append(task)
        self._step([task], starting=True)

    def _choose(self) -> list[Task]:
        """The most urgent task that can go on, with the most urgent of those that share its batch."""
        # A reader who has stopped reading holds nobody up: if its slot is wanted, its job runs on to the end.
        wanted: set[Runner] = {task.runner for task in self.queued if task.state is State.QUEUED}
        group, now, self._resume_at = list[Task](), time.perf_counter(), None
        for task in sorted(self.active, key=attrgetter("deadline")):
            if group and task.batch != group[0].batch:
                continue
            if (resume_at := task.resume_at) > now:
                self._resume_at = min(resume_at, self._resume_at or resume_at)
            elif task.state is State.RUNNING or (task.state is State.WAITING_FOR_READER and task.runner in wanted):
                group.append(task)
                if task.batch is None or len(group) == task.width:
                    break
        return group

    def _step(self, group: list[Task], starting: bool = False) -> None:
        start, last, first = time.perf_counter(), set(self._last), group[0]
        for task in group:
            if task not in last:
                task.clock.paused += start - task.stepped
        meter, setup_ms = first.meter, first.tally.setup_ms
        first.start() if starting else type(first).step(group)
        end = time.perf_counter()
        if meter:  # the time between two steps counts, as the GPU may be at work on the first
            meter.spend(max(0, end - (self._ended if last else start) - (first.tally.setup_ms - setup_ms) / 1e3))
        self._last, self._ended = group, end
        for task in group:
            task.mark(start, end)
            if task.tally.short_of_memory:
                task.tally.short_of_memory = False
                self._evict()
            if task.state is State.ENDED:
                self._settle(task)

    def _settle(self, task: Task) -> None:
        """If it has ended, free its slot, and only then tell its caller."""
        if task.state is not State.ENDED:
            return
        error, task.error = task.error, None
        try:
            task.close()
        except Exception as failure:
            error = error or failure
        self.residency.touch(task.tally.used)
        (self.queued if task in self.queued else self.active).remove(task)
        if (idle := task.terms.idle_unload) is not None:
            self._unload_at = time.perf_counter() + idle
        if isinstance(error, PackageNeeded):
            task.state = State.PREPARING
            self.queued.insert(0, task)
            return self._prepare(task, partial(task.compile_apart, error.with_traceback(None)))
        if isinstance(error, Overloaded) and task.restartable and self.active:  # its engine has no room for it yet
            return self._requeue(task, wait=True)
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
            if hardware.out_of_memory(error):
                error = None
                if self._retry(task):
                    return
                error = RunError(f"The GPU has too little free memory for {task.runner.workload.model}.")
        task.handle.finish(error)

    def _retry(self, task: Task) -> bool:
        """Make room for a task that ran out of memory, or have it wait for another to leave."""
        freed = self._evict(task, jobs=2**task.retries)
        task.retries += 1
        if not (freed or self.active) or not task.restartable or task.retries > MAX_RETRIES:
            return False
        self._requeue(task, wait=not freed)
        return True

    def _requeue(self, task: Task, wait: bool) -> None:
        if wait:
            task.after = [other for other in self.active if other.runner is task.runner] or list(self.active)
        task.state = State.QUEUED
        self.queued.insert(0, task)
        self._wake.set()

    def _evict(self, *also: Task, jobs: int = 1) -> bool:
        collector.unsettle()
        return self.residency.evict({cost for task in (*self.active, *also) for cost in task.tally.used}, jobs)


def _load(tasks: list[Task]) -> float:
    """The share of the scheduler's time that their listeners need."""
    fed = (task for task in tasks if task.terms.priority <= Priority.LIVE and task.state is not State.WAITING_FOR_INPUT)
    return sum(meter.load * count for meter, count in Counter(map(attrgetter("meter"), fed)).items() if meter)


_starting = threading.Lock()


def shared() -> Scheduler:
    """The scheduler of all this process's services. Threads do not survive a fork, so each worker has its own."""
    with _starting:
        return _scheduler_of(os.getpid())


@cache
def _scheduler_of(pid: int) -> Scheduler:
    return Scheduler()
