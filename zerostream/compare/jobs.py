"""The two jobs that the worker runs: A against B, and every switch against the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace

from optim import SWITCHES, Options
from optim.measure import ab, verdicts
from optim.measure.budget import DEFAULT_SECONDS, MAX_SECONDS, MIN_STEPS
from zerostream.compare.report import Ablation, Arm, Comparison
from zerostream.compare.study import Study, Working
from zerostream.core.errors import RequestError
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.serving.runner import Runner
from zerostream.workloads.batch import WIDTH

ALL = Options.parse(SWITCHES)


@dataclass(frozen=True)
class Outputs:
    """What each arm made: text, or the content of a media file."""

    a: str | bytes
    b: str | bytes


@dataclass(frozen=True)
class Compare:
    """Yields `Status` lines, the `Outputs`, and then the `Comparison`."""

    workload: str
    request: Request
    a: Options = Options()  # noqa: RUF009
    b: Options = ALL
    budget: float = DEFAULT_SECONDS
    intelligibility: bool = False
    streams: int = 1

    def __post_init__(self) -> None:
        _check(self.request, self.budget, self.streams)

    def gpu_seconds(self, workload: Workload) -> float:
        return self.budget + workload.gpu_seconds(workload.example(), ALL)

    def run(self, runner: Runner) -> Working[None]:
        study = Study(runner, self.request, [self.a, self.b], self.budget, self.streams)
        yield from study.probe()
        (run_a, chunks_a), (run_b, chunks_b) = yield from study.sample(share=0.25)
        yield Outputs(runner.workload.join(chunks_a), runner.workload.join(chunks_b))
        scored = self.intelligibility or getattr(self.request, "scored", False)
        scores = [runner.engine.score(self.request, chunks) for chunks in (chunks_a, chunks_b) if scored]
        yield from study.check_fidelity(share=0.45)
        yield from (event for event in study.time_rounds() if event is not None)
        a, b = study.arm(0), study.arm(1)
        yield Comparison(
            context=study.context(),
            arms=[a, b],
            floor=study.floor,
            speedup=b.speedup,
            fidelity=b.fidelity,
            break_even_steps=_break_even(a, b),
            a=run_a.receipt.to_json(),
            b=run_b.receipt.to_json(),
            scores=scores,
        )


@dataclass(frozen=True)
class Ablate:
    """Yields `Status` lines and an `Ablation` after each round. The last one is `complete`."""

    workload: str
    request: Request
    switches: Options = ALL
    exhaustive: bool = False
    budget: float = DEFAULT_SECONDS
    streams: int = 1

    def __post_init__(self) -> None:
        _check(self.request, self.budget, self.streams)

    def gpu_seconds(self, workload: Workload) -> float:
        return self.budget + workload.gpu_seconds(workload.example(), ALL)

    def run(self, runner: Runner) -> Working[None]:
        everything = applicable(self.switches, runner.workload)
        arms = verdicts.ablation_arms(everything, self.exhaustive)
        study = Study(runner, self.request, arms, self.budget, self.streams)
        yield from study.probe()
        yield from study.check_fidelity(share=0.25)
        for event in study.time_rounds():
            yield _ablation(study, everything, complete=False) if event is None else event
        yield _ablation(study, everything, complete=True)


def applicable(switches: Options, workload: Workload) -> Options:
    """Those of `switches` that an ablation of `workload` can try."""
    left = replace(switches, **dict.fromkeys(workload.cannot_use, False))
    if not left.names:
        raise RequestError(f"An ablation needs at least one switch that applies to {workload.name}.")
    return left


def _ablation(study: Study, everything: Options, complete: bool) -> Ablation:
    arms = {options: study.arm(index) for index, options in enumerate(study.arms)}
    return verdicts.judge(study.context(), arms, everything, study.floor, complete)


def _break_even(a: Arm, b: Arm) -> int | None:
    if b.speedup.low <= 1:
        return None
    extra = b.setup_ms - a.setup_ms + b.first_chunk_ms - a.first_chunk_ms
    return ab.break_even(extra, 1e3 / a.steps_per_second - 1e3 / b.steps_per_second)


def _check(request: Request, budget: float, streams: int) -> None:
    if not isinstance(streams, int) or not 1 <= streams <= WIDTH:
        raise RequestError(f"The number of streams must be a whole number from 1 to {WIDTH}, not {streams}.")
    if streams > 1 and request.path == "single":
        raise RequestError("Several streams are measured on the batched path: leave the path out.")
    if not isinstance(budget, int | float) or not 1 <= budget <= MAX_SECONDS:
        raise RequestError(f"The budget must be from 1 to {MAX_SECONDS:g} seconds, not {budget}.")
    if request.max_steps < MIN_STEPS:
        raise RequestError(f"A comparison needs a length of at least {MIN_STEPS}, not {request.max_steps}.")
