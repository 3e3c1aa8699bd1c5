"""Timing several arms in turns, and summing up each one's runs."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

import torch

from optim.measure import ab
from optim.measure.budget import Budget
from optim.measure.fidelity import Fidelity
from optim.measure.report import Arm
from optim.measure.tally import Cost, Tally
from optim.options import CHOICES, EXTRAS, Options

MIN_ROUNDS, MAX_ROUNDS = 4, 12
IN_PART = "ran only in part"


@dataclass(frozen=True)
class Timing:
    """One timed run."""

    ms: float
    """What the arms are compared on."""
    steps: float
    """How many were taken in that time."""
    first_ms: float
    step_ms: Sequence[float]
    arrivals: Sequence[tuple[float, int]]
    tally: Tally
    peak_memory_mb: float | None


def rounds(arms: int, budget: Budget, fewest: int = MIN_ROUNDS) -> Iterator[Sequence[int]]:
    """The order of the arms in each round: forwards then backwards, for as many pairs of rounds as fit."""
    began = budget.used
    for done in range(MAX_ROUNDS):
        if done % 2 == 0:
            last_two, began = budget.used - began, budget.used
            if done >= fewest and budget.left < 1.15 * last_two:
                return
        yield ab.turn_order(range(arms), done)


def summarise(
    options: Options,
    runs: Sequence[Timing],
    reference: Sequence[Timing],
    fidelity: Fidelity,
    outcome: tuple[list[str], dict[str, str]],
    launches: tuple[int | None, int | None] = (None, None),
) -> Arm:
    """`outcome` is what engaged and what was skipped, and `launches` a step's kernels and launches from the host."""
    gaps = torch.tensor([gap for run in runs for gap in run.step_ms], dtype=torch.float64)
    typical = sorted(runs, key=lambda run: run.ms)[len(runs) // 2]
    return Arm(
        switches=str(options),
        engaged=outcome[0],
        skipped=outcome[1],
        speedup=ab.speedup([run.ms for run in reference], [run.ms for run in runs]),
        steps_per_second=round(statistics.median(run.steps / run.ms * 1e3 for run in runs), 3),
        first_chunk_ms=round(statistics.median(run.first_ms for run in runs), 2),
        step_p50_ms=round(gaps.quantile(0.5).item(), 3),
        step_p95_ms=round(gaps.quantile(0.95).item(), 3),
        peak_memory_mb=runs[-1].peak_memory_mb,
        kernels_per_step=launches[0],
        launches_per_step=launches[1],
        setup=by_kind(cost for cost in runs[-1].tally.used if cost.kind != "upload"),
        streaming_ms=[round(run.ms, 4) for run in runs],
        arrivals=[(round(ms, 2), steps) for ms, steps in typical.arrivals],
        fidelity=fidelity,
    )


def account(options: Options, tally: Tally, inapplicable: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Sort each requested switch into engaged or skipped, from the counters. Partly engaged is skipped."""
    engaged, skipped = [], {}
    for name in options.names:
        reason = inapplicable.get(name) or tally.skipped.get(name)
        if not tally.counts[name]:
            skipped[name] = reason or "the run ended before it came into use"
        elif reason:
            skipped[name] = f"{IN_PART}: {reason}"
        else:
            engaged.append(name)
    return engaged, skipped


def component_notes(tally: Tally) -> list[str]:
    """A sentence for each component of a pipeline: what it got, and why not the rest."""
    notes = []
    for name, own in tally.components.items():
        missed: dict[str, list[str]] = {}
        for switch in (*CHOICES, *EXTRAS):
            if switch in own.skipped and not own.counts[switch] and switch != "predictor_graph":
                missed.setdefault(own.skipped[switch], []).append(switch)
        got = ", ".join(switch for switch in (*CHOICES, *EXTRAS) if own.counts[switch]) or "nothing"
        notes.append(f"{name} got {got}." + "".join(f" No {' or '.join(some)}: {why}." for why, some in missed.items()))
    return notes


def by_kind(costs: Iterable[Cost]) -> dict[str, float]:
    """Milliseconds of set-up for each kind: upload, transform, kernel, compile, load, capture."""
    totals: dict[str, float] = {}
    for cost in costs:
        totals[cost.kind] = round(totals.get(cost.kind, 0) + cost.ms, 2)
    return totals


def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
        found.update({package.name: package.version for package in metadata.distributions(name="triton")})
    return found
