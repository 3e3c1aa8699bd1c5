"""Jobs: what the service can be asked to do."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Protocol

from optim import Options
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.pipelines.registry import PIPELINES
from zerostream.serving.runner import Runner


class Job(Protocol):
    """Plain data that says what to do with a workload.

    The scheduler advances `run` between other jobs' steps. A job that is made of other jobs is a `Pipeline` instead.
    """

    @property
    def workload(self) -> str: ...

    @property
    def request(self) -> Any: ...

    def gpu_seconds(self, workload: Workload) -> float:
        """How much GPU time to ask the platform for."""

    def run(self, runner: Runner) -> Generator[Any, None, None]: ...


@dataclass(frozen=True)
class StreamJob:
    """Serve one request: yields a `Delivery` for each chunk, then the `Receipt`."""

    workload: str
    request: Request
    options: Options

    def gpu_seconds(self, workload: Workload) -> float:
        return workload.gpu_seconds(self.request, self.options)

    def run(self, runner: Runner) -> Generator[Any, None, None]:
        run = yield from runner.run(self.request, self.options)
        yield run.receipt


def job_for(name: str, workload: Workload, request: Request, options: Options) -> Any:
    """What serves `request`: a job of the workload's own, a pipeline, or one session."""
    return workload.job(request, options) or PIPELINES.get(type(request), StreamJob)(name, request, options)
