"""The scheduler: one thread that owns the GPU, admits jobs to slots, and interleaves them step by step.

It is one lasting thread because grad mode, CUDA streams and cuDNN's plans all belong to a thread.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
import traceback
from collections import Counter, deque
from functools import cache

import torch

from optim import hardware
from zerostream.core.errors import RunError
from zerostream.serving.residency import Residency
from zerostream.serving.runner import Runner
from zerostream.serving.tasks import Task

log = logging.getLogger(__name__)

MAX_RETRIES = 8
"""After running out of memory. Each retry evicts twice as much as the last."""


class Scheduler:
    def __init__(self) -> None:
        self.residency = Residency()
        self.queued: list[Task] = []
        self.active: list[Task] = []
        self._arrivals: deque[Task] = deque()
        self._wake, self._stopping = threading.Event(), False
        self._last: list[Task] = []
        self._thread = threading.Thread(target=self._serve, name="zerostream-gpu", daemon=True)
        self._thread.start()

    def add(self, task: Task) -> None:
        task.handle.wake = self._wake.set
        self._arrivals.append(task)
        self._wake.set()

    def stop(self) -> None:
        """Cancel everything, and wait a moment for the step in hand: torch aborts if Python ends during one."""
        self._stopping = True
        self._wake.set()
        self._thread.join(5)

    @torch.no_grad()
    def _serve(self) -> None:
        while self.active or self.queued or self._arrivals or not self._stopping:
            self._wake.clear()
            try:
                stepped = self._turn()
            except Exception as error:  # a fault here, or a broken device: no caller may be left waiting
                log.exception("The scheduler failed")
                for task in (*self.active, *self.queued):
                    task.handle.finish(error)
                self.active, self.queued, self._last, stepped = [], [], [], False
            if not (stepped or self._stopping):
                self._wake.wait()

    def _turn(self) -> bool:
        while self._arrivals:
            self.queued.append(self._arrivals.popleft())
        for task in (*self.active, *self.queued):
            if task.handle.cancelled or self._stopping:
                task.cancel()
            elif task.handle.inbox:
                task.take_input()
            self._settle(task)
        self._admit()
        group = self._choose()
        if group:
            self._step(group)
        self._last = [task for task in group if task in self.active]
        return bool(group)

    def _admit(self) -> None:
        if not self.queued:
            return
        taken = Counter(task.runner for task in self.active)
        for task in sorted(self.queued, key=lambda task: task.background):
            if taken[task.runner] < task.slots and not (
                task.after and all(other in self.active for other in task.after)
            ):
                taken[task.runner] += 1
                self.queued.remove(task)
                if self.active:
                    task.clock.crowded = self.active[0].clock.crowded = True
                task.after = ()
                self.active.append(task)

    def _choose(self) -> list[Task]:
        """The most urgent task that can go on, with those that share its batch."""
        if timed := [task for task in self._last if task.clock.timing and task in self.active]:
            return timed
        # A reader who has stopped reading holds nobody up: if its slot is wanted, its job runs on to the end.
        wanted: set[Runner] = {task.runner for task in self.queued}
        ready = [
            task for task in self.active if not task.waiting and (not task.handle.stalled or task.runner in wanted)
        ]
        if not ready:
            return []
        first = min(ready, key=lambda task: task.deadline)
        return [first] if (batch := first.batch) is None else [task for task in ready if task.batch == batch]

    def _step(self, group: list[Task]) -> None:
        start, last = time.perf_counter(), set(self._last)
        for task in group:
            if task not in last:
                task.clock.paused += start - task.stepped
        type(group[0]).step(group)
        end = time.perf_counter()
        for task in group:
            task.stepped = end
            if task.tally.short_of_memory:
                task.tally.short_of_memory = False
                self._evict()
            self._settle(task)

    def _settle(self, task: Task) -> None:
        """If it has ended, free its slot, and only then tell its caller."""
        error, task.error = task.error, None
        if error is None and not task.finished:
            return
        try:
            task.close()
        except Exception as failure:
            error = error or failure
        self.residency.touch(task.tally.used)
        (self.active if task in self.active else self.queued).remove(task)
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
        if not freed:
            task.after = [other for other in self.active if other.runner is task.runner] or list(self.active)
        self.queued.insert(0, task)
        self._wake.set()
        return True

    def _evict(self, *also: Task, jobs: int = 1) -> bool:
        return self.residency.evict({cost for task in (*self.active, *also) for cost in task.tally.used}, jobs)


_starting = threading.Lock()


def shared() -> Scheduler:
    """The scheduler of all this process's services. Threads do not survive a fork, so each worker has its own."""
    with _starting:
        return _scheduler_of(os.getpid())


@cache
def _scheduler_of(pid: int) -> Scheduler:
    scheduler = Scheduler()
    atexit.register(scheduler.stop)
    return scheduler
