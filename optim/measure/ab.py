"""An honest A/B of any two callables.

GPUs warm up and neighbours come and go, so timing A and then B finds winners that are not there. Here the arms
take turns, A B B A, each whole run is one sample, and the interval is on the log ratios of neighbouring runs.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Speedup:
    """How many times faster B is than A, with a 95% interval."""

    ratio: float
    low: float
    high: float

    def __post_init__(self) -> None:
        if not 0 < self.low <= self.ratio <= self.high < math.inf:
            raise ValueError("a speed-up must be positive and lie within its interval")

    @property
    def detectable(self) -> bool:
        return not self.low <= 1 <= self.high

    def __str__(self) -> str:
        interval = f"95% interval {self.low:#.3g} to {self.high:#.3g}"
        if not self.detectable:
            return f"no detectable difference ({interval})"
        return f"{self.ratio:#.3g}× as fast{'' if self.ratio > 1 else ', so slower'} ({interval})"


UNMEASURED = Speedup(1.0, 1.0, 1.0)
"""For a switch that did not run. Whatever its arm measured was noise, or the doing of something else."""


def speedup(a: Sequence[float], b: Sequence[float]) -> Speedup:
    """From the durations of paired runs: `a[i]` and `b[i]` were taken in the same round."""
    logs = [math.log(first / second) for first, second in zip(a, b, strict=True)]
    if len(logs) < 2:
        raise ValueError("An interval needs at least two pairs of runs.")
    mean = statistics.fmean(logs)
    margin = student_t(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Speedup(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def turn_order(arms: Sequence[T], round_index: int) -> Sequence[T]:
    """Forwards, then backwards, so that a steady drift cancels over each two rounds."""
    return arms[::-1] if round_index % 2 else arms


def compare(
    a: Callable[[], object],
    b: Callable[[], object],
    *,
    pairs: int = 8,
    warmup: int = 2,
    clock: Callable[[], float] = time.perf_counter,
) -> Speedup:
    """Time `pairs` runs of each callable after `warmup` untimed ones. Work queued on the GPU is waited for."""
    if pairs < 2 or warmup < 0:
        raise ValueError(f"compare needs at least 2 pairs and a warmup of 0 or more, not {pairs} and {warmup}.")
    durations: tuple[list[float], list[float]] = ([], [])
    for index in range(-warmup, pairs):
        for arm, kept in turn_order(list(zip((a, b), durations, strict=True)), index):
            start = clock()
            arm()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            if index >= 0:
                kept.append(clock() - start)
    return speedup(*durations)


def break_even(extra_setup: float, saved_per_step: float) -> int | None:
    """The steps after which the faster arm has earned back its set-up, or None if it never does."""
    return math.ceil(max(0.0, extra_setup) / saved_per_step) if saved_per_step > 0 else None


def student_t(degrees: int) -> float:
    """The 97.5th percentile of Student's t: exact up to 4 degrees of freedom, then by its series in 1/degrees."""
    if degrees <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[degrees - 1]
    return sum(term / degrees**power for power, term in enumerate((1.959964, 2.372272, 2.822499, 2.555851, 1.589536)))
