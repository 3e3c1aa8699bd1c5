"""The worker: one thread that owns all GPU state and takes jobs in turn."""

from __future__ import annotations

import gc
import math
import os
import threading
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Any

import torch

from optim import Store
from zerostream.core.errors import RunError
from zerostream.core.events import Status, Step
from zerostream.core.workload import Workload
from zerostream.serving.jobs import Job
from zerostream.serving.runner import Placement, Runner

SETUP_MESSAGES = {
    "upload": "Preparing the model…",
    "kernel": "Preparing Triton kernels…",
    "compile": "Compiling an AOTI package. This happens once and can take a minute…",
}


class Worker:
    """Jobs run whole, one after another, so they can share caches and graphs.

    They run on one lasting thread because Gradio moves a generator between threads, while grad mode, CUDA
    streams and cuDNN's plans belong to a thread. A slow reader never holds the GPU up.
    """

    def __init__(self, workloads: Mapping[str, Workload], dtype: str | None = None, store: Store | None = None) -> None:
        self.workloads, self.dtype, self.store = workloads, dtype, store or Store()
        self._runners: dict[Workload, Runner] = {}
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def run(self, job: Job, pulse: float | None = None) -> Generator[Any, None, None]:
        """The job's events. Closing the generator cancels the job at its next step.

        With `pulse`, a `Step` is also yielded after that many quiet seconds, for a caller that can stop only then.
        """
        events: SimpleQueue[Any] = SimpleQueue()
        cancelled = threading.Event()
        # Threads do not survive a fork, so each ZeroGPU process starts its own.
        thread = self._threads.setdefault(os.getpid(), ThreadPoolExecutor(1, "zerostream-gpu"))
        future = thread.submit(self._serve, job, events, cancelled)
        future.add_done_callback(lambda _: events.put(None))
        try:
            while (event := _next_event(events, pulse)) is not None:
                yield event
            future.result()
        finally:
            cancelled.set()
            if not future.cancel():
                wait([future], timeout=2)  # the step in hand ends before the platform takes the GPU back

    def gpu_seconds(self, job: Job) -> int:
        return math.ceil(job.gpu_seconds(self._workload(job)))

    def _workload(self, job: Job) -> Workload:
        return self.workloads[job.workload].serving(job.request)

    @torch.no_grad()
    def _serve(self, job: Job, events: SimpleQueue[Any], cancelled: threading.Event) -> None:
        """Models stay on the GPU until it fills. Then all are dropped, and a job that has sent nothing starts again."""
        workload, begun = self._workload(job), False
        while not cancelled.is_set():
            crowded = bool(self._runners.keys() - {workload})
            try:
                with closing(job.run(self._runner(workload, events))) as running:
                    for event in running:
                        if cancelled.is_set():
                            break
                        if not isinstance(event, Step):
                            begun = begun or not isinstance(event, Status)
                            events.put(event)
                return
            except torch.OutOfMemoryError:
                self._runners.clear()
            gc.collect()  # here, where the exception no longer holds the failed job's tensors
            torch.cuda.empty_cache()
            if begun or not crowded:
                raise RunError(f"The GPU has too little free memory for {workload.model}.")

    def _runner(self, workload: Workload, events: SimpleQueue[Any]) -> Runner:
        def announce(kind: str) -> None:
            if kind in SETUP_MESSAGES:
                events.put(Status(SETUP_MESSAGES[kind]))

        if workload not in self._runners:
            self._runners[workload] = Runner(workload, Placement.choose(self.dtype), self.store)
        self._runners[workload].on_setup = announce
        return self._runners[workload]


def _next_event(events: SimpleQueue[Any], patience: float | None) -> Any:
    try:
        return events.get(timeout=patience)
    except Empty:
        return Step()
