"""Paying for set-up before callers come: the upload, the kernels, and the graphs of both paths and every bucket."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from optim import Options
from zerostream.core import collector
from zerostream.core.events import Step
from zerostream.core.workload import Workload
from zerostream.serving.runner import Runner
from zerostream.workloads.paths import BatchingEngine

STEPS = 31
"""Enough for a chunk of every size."""


@dataclass(frozen=True)
class Warm:
    """A job. `request` is the model's example. A ZeroGPU worker has no use for it, and builds only what it needs."""

    workload: str
    request: Any
    options: Options
    settle: bool = False
    """Exempt what is alive afterwards from collection."""
    compiles = True

    def gpu_seconds(self, workload: Workload) -> float:
        return 2 * workload.gpu_seconds(self.request, self.options)

    def run(self, runner: Runner) -> Generator[Any, None, None]:
        request = self.request
        if isinstance(engine := runner.engine, BatchingEngine):
            yield from (Step() for _ in engine.warm(self.options))
            usual = {"chunk_frames": type(request).chunk_frames} if hasattr(request, "chunk_frames") else {}
            request = replace(request, max_steps=STEPS, **usual)
        yield from runner.run(request, self.options, deliver=lambda _: Step())
        if isinstance(engine, BatchingEngine) and runner.placement.device.type == "cuda":
            yield from runner.run(replace(request, shared=True), self.options, deliver=lambda _: Step())
        if self.settle:
            collector.settle()
