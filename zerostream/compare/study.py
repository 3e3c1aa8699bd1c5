"""Measuring several sets of switches on one request, within a budget.

The methods that run the model are generators: they yield progress, and `Step`s at which the scheduler can cancel
them or step another job.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import date
from itertools import pairwise
from typing import Any, Protocol, TypeVar, runtime_checkable

from optim import Options, hardware
from optim.measure import tally
from optim.measure.budget import MIN_STEPS, Pace
from optim.measure.fidelity import Fidelity
from optim.measure.rounds import MAX_ROUNDS as MAX_ROUNDS
from optim.measure.rounds import MIN_ROUNDS, Timing, component_notes, rounds, summarise, versions
from zerostream.compare.budget import JobBudget
from zerostream.compare.report import Arm, Context
from zerostream.core import clock
from zerostream.core.engine import Trace
from zerostream.core.errors import RequestError
from zerostream.core.events import Chunk, Delivery, Status, Step
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.serving.runner import Run, Runner
from zerostream.workloads.batch import STEP_FUNCTIONS
from zerostream.workloads.paths import has_paths

T = TypeVar("T")
Working = Generator[Any, None, T]

MAX_STEPS = 128
"""For timed runs. More rounds narrow the interval; longer runs hardly do."""


@runtime_checkable
class Settling(Protocol):
    """A workload whose first steps are unlike the rest, and too slow to repeat before every timed run."""

    steady_note: str
    """Tells a report's reader what was timed."""

    def steady(self, request: Any) -> Request:
        """`request`, begun in the steady state. Its stream opens with an empty chunk, which starts the clock."""


class Study:
    """The first of `arms` is the reference. An arm may appear twice. Timed runs have `streams` at once."""

    def __init__(
        self, runner: Runner, request: Request, arms: Sequence[Options], seconds: float, streams: int = 1
    ) -> None:
        # Only the batched path has this switch, and the arms must differ in nothing else.
        narrow = "fp8_activations" in runner.workload.extras and any(arm.fp8_activations for arm in arms)
        if streams > 1 or (narrow and request.path == "auto"):
            request = replace(request, path="batched")
        self.runner, self.request, self.arms, self.streams = runner, request, arms, streams
        self.workload, self.budget = runner.workload, JobBudget(seconds)
        self.paces: list[Pace] = []
        self.launches: list[dict[str, tuple[int, int]]] = []
        self.fidelities: list[Fidelity] = []
        self.floor: Fidelity | None = None
        self.timed: list[list[Run]] = [[] for _ in arms]
        self.settling = self.workload if isinstance(self.workload, Settling) else None
        self.openings: list[Run] = []
        """Where timed runs begin in the steady state: each arm's real first step."""
        if self.settling:
            self.budget.notes.append(self.settling.steady_note)
        if streams > 1:
            check_batches(self.workload)
            self.budget.notes.append(f"{streams} streams ran at once, on the batched path. Rates are their total.")

    def probe(self) -> Working[None]:
        """Two short runs of each arm: one pays for its set-up and counts its launches, one finds its pace."""
        for index, options in enumerate(self.arms):
            yield self._status(f"Setting up {index + 1} of {len(self.arms)}")
            self.launches.append({})
            if self.settling:
                self.paces.append((yield from self._probe_settling(options)))
                continue
            yield from self._run(self._fixed(MIN_STEPS), options, launches=self.launches[-1], timed=False)
            self.paces.append((yield from self._pace(options)))

    def sample(self, share: float) -> Working[list[tuple[Run, list[Chunk]]]]:
        """Each arm's own output, as a visitor would get it."""
        request = replace(self.request, max_steps=self._fit("the outputs", self.request.max_steps, share, self.paces))
        samples = []
        for options in self.arms:
            yield self._status("Making the outputs")
            chunks: list[Chunk] = []
            samples.append(((yield from self._run(request, options, chunks, timed=False)), chunks))
        if all(run.receipt.steps < request.max_steps for run, _ in samples) and request != self.request:
            self.budget.notes.pop()  # both ended by themselves, so nothing was cut
        return samples

    def check_fidelity(self, share: float) -> Working[None]:
        """Force every arm along the first one's choices, and all-off too, in both precisions, for the floor."""
        steps = min(self.workload.fidelity_steps, self.request.max_steps)
        if steps > 1:
            floor_runs = self.paces[:1] if self.arms[0] == Options() else [(yield from self._pace(Options()))] * 2
            steps = self._fit("the fidelity runs", steps, share, self.paces + floor_runs)
        request = self._fixed(steps)
        yield self._status("Measuring fidelity")
        reference = plain = self._trace(self.runner, request, self.arms[0], None)
        for index, options in enumerate(self.arms):
            yield Step()
            trace = self._trace(self.runner, request, options, reference) if index else reference
            self.fidelities.append(self.runner.engine.fidelity(reference, trace))
        yield self._status("Measuring the BF16 floor")
        if self.arms[0] != Options():
            plain = self._trace(self.runner, request, Options(), reference)
        self.floor = self._floor(request, plain)

    def time_rounds(self) -> Working[None]:
        """Run every arm in turn, forwards then backwards. Yields None after each round from the second on."""
        wanted = min(MAX_STEPS, self.request.max_steps)
        # One slow step is already a steady sample, and many arms may leave time for only two rounds of it.
        fewest_steps, fewest_rounds = (1, 2) if self.settling else (MIN_STEPS, MIN_ROUNDS)
        request = self._timed(self._fit("the timed runs", wanted, 0.8, self.paces * MIN_ROUNDS, fewest_steps))
        # Libraries choose their algorithms when they first see a shape, which must not land on one arm.
        quickest = min(range(len(self.arms)), key=lambda index: self.paces[index].step_ms)
        if not self.settling:  # whose steps all have the shapes that the probe met
            yield from self._run(request, self.arms[quickest], timed=False)
        for done, order in enumerate(rounds(len(self.arms), self.budget, fewest_rounds)):
            yield self._status(f"Timing round {done + 1}")
            for index in order:
                run = yield from self._run(request, self.arms[index])
                if run.tally.paid:
                    run = yield from self._run(request, self.arms[index])
                self.timed[index].append(run)
            if done:
                yield None

    def arm(self, index: int) -> Arm:
        runs = self.timed[index]
        functions = STEP_FUNCTIONS if self.request.path == "batched" else self.workload.step_functions
        counted = [self.launches[index][name] for name in functions if name in self.launches[index]]
        kernels, launches = map(sum, zip(*counted, strict=True)) if counted else (None, None)
        opening, last = self.openings[index] if self.openings else None, runs[-1].receipt
        timings, reference = ([_timing(run, opening) for run in arm] for arm in (runs, self.timed[0]))
        outcome = last.engaged, last.skipped
        return summarise(self.arms[index], timings, reference, self.fidelities[index], outcome, (kernels, launches))

    def context(self) -> Context:
        receipt = self.timed[0][-1].receipt
        return Context(
            workload=receipt.workload,
            model=receipt.model,
            weights=receipt.weights,
            device=receipt.device,
            dtype=receipt.dtype,
            seed=receipt.seed,
            date=date.today().isoformat(),
            versions=versions(),
            step_name=self.workload.step_name,
            step_seconds=self.workload.step_seconds,
            steps=receipt.steps,
            rounds=len(self.timed[0]),
            budget_seconds=self.budget.seconds,
            used_seconds=round(self.budget.used, 2),
            notes=[*self.budget.summary(), *component_notes(self.timed[-1][-1].tally)],
        )

    def _floor(self, request: Request, plain: Trace) -> Fidelity | None:
        placement = self.runner.placement
        if reason := hardware.bfloat16_obstacle(placement.device):
            self.budget.notes.append(f"There is no BF16 floor: {reason}.")
            return None
        other = "float32" if placement.dtype == "bfloat16" else "bfloat16"
        try:
            twin = Runner(self.workload, replace(placement, dtype=other), self.runner.store)
            traces = {placement.dtype: plain, other: self._trace(twin, request, Options(), plain)}
        except RuntimeError as error:
            if not hardware.out_of_memory(error):
                raise
            self.budget.notes.append(f"There is no BF16 floor: the GPU has no room for a {other} copy of the model.")
            return None
        return self.runner.engine.fidelity(traces["float32"], traces["bfloat16"])

    def _trace(self, runner: Runner, request: Request, options: Options, forced: Trace | None) -> Trace:
        with self.runner.new_tally().active() as counted:
            trace = runner.engine.trace(request, options, forced)
        tally.use(*counted.used)
        self.budget.excuse(counted)
        return trace

    def _run(
        self,
        request: Request,
        options: Options,
        chunks: list[Chunk] | None = None,
        launches: dict[str, tuple[int, int]] | None = None,
        timed: bool = True,
    ) -> Working[Run]:
        def keep(delivery: Delivery) -> Step:
            if chunks is not None:
                chunks.append(delivery.chunk)
            return Step()

        counted = self.runner.new_tally()
        counted.launches = launches
        yield Step()  # others have their turns between runs, and during those that are not timed
        with clock.current().quiet() if timed else nullcontext():
            streams = self.streams if chunks is None else 1  # a stream's output is the same without the others
            run = yield from self.runner.run(request, options, counted, keep, streams)
        self.budget.excuse(counted)
        return run

    def _probe_settling(self, options: Options) -> Working[Pace]:
        """One steady step and one real first step. A capture runs a pass, so its time counts towards the pace."""
        run = yield from self._run(self._timed(1), options, launches=self.launches[-1])
        if not self.openings:
            yield from self._run(self._fixed(1), options)  # libraries meet the first step's shapes
        self.openings.append((yield from self._run(self._fixed(1), options)))
        step_ms = _streaming_ms(run) + run.receipt.setup.get("capture", 0)
        return Pace(1.15 * step_ms, step_ms)  # and the prompt is encoded first

    def _pace(self, options: Options) -> Working[Pace]:
        run = yield from self._run(self._fixed(MIN_STEPS), options)
        return Pace(run.arrivals[0][0], 1e3 * self.streams / _rate(run))

    def _fixed(self, steps: int) -> Request:
        return replace(self.request, max_steps=steps, fixed_length=True)

    def _timed(self, steps: int) -> Request:
        return self.settling.steady(self._fixed(steps)) if self.settling else self._fixed(steps)

    def _fit(self, what: str, wanted: int, share: float, runs: Sequence[Pace], fewest: int = MIN_STEPS) -> int:
        return self.budget.fit(what, wanted, self.workload.step_name, share, runs, fewest)

    def _status(self, message: str) -> Status:
        return Status(f"{message}…", min(1.0, self.budget.used / self.budget.seconds))


def check_batches(workload: Workload) -> None:
    if not has_paths(workload.parameters):
        raise RequestError(f"Only one stream can be measured for {workload.name}, which has no batched path.")


def _streaming_ms(run: Run) -> float:
    return run.arrivals[-1][0] - run.arrivals[0][0]


def _rate(run: Run) -> float:
    """Steps a second after the first chunk."""
    return (run.arrivals[-1][1] - run.arrivals[0][1]) / _streaming_ms(run) * 1e3


def _timing(run: Run, opening: Run | None) -> Timing:
    steps, first_ms = run.arrivals[-1][1] - run.arrivals[0][1], (opening or run).arrivals[0][0]
    gaps = [later - earlier for earlier, later in pairwise(run.step_times)]
    return Timing(_streaming_ms(run), steps, first_ms, gaps, run.arrivals, run.tally, run.receipt.peak_memory_mb)
