"""Fitting a comparison into its time."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from optim.measure.tally import Tally

DEFAULT_SECONDS = 20.0
MAX_SECONDS = 3600.0
MIN_STEPS = 3
"""Enough for a graph to be captured and replayed."""


@dataclass(frozen=True)
class Pace:
    """How long a run of one arm takes."""

    first_ms: float
    step_ms: float


class Budget:
    """A clock that stops for compiling, which happens once, cannot be shortened, and is reported as set-up."""

    def __init__(self, seconds: float, now: Callable[[], float] = time.perf_counter) -> None:
        self.seconds, self.compiling = seconds, 0.0
        self.notes: list[str] = []
        self._now, self._start = now, now()

    @property
    def used(self) -> float:
        return self._now() - self._start - self.compiling

    @property
    def left(self) -> float:
        return self.seconds - self.used

    def excuse(self, counted: Tally) -> None:
        self.compiling += sum(cost.ms for cost in counted.paid if cost.kind in ("compile", "kernel")) / 1e3

    def fit(
        self, what: str, wanted: int, unit: str, share: float, runs: Sequence[Pace], fewest: int = MIN_STEPS
    ) -> int:
        """The most steps, up to `wanted`, with which all of `runs` take `share` of the time that is left."""
        spare_ms = share * self.left * 1e3 - sum(run.first_ms for run in runs)
        steps = min(wanted, max(fewest, 1 + int(spare_ms / sum(run.step_ms for run in runs))))
        if steps < wanted:
            self.notes.append(
                f"To fit {self.seconds:g} s, {what} were shortened from {wanted} to {plural(steps, unit)}."
            )
        return steps

    def summary(self) -> list[str]:
        notes = list(self.notes)
        if self.compiling >= 0.5:
            notes.append(f"One-off compiling took {self.compiling:.0f} s, outside the budget.")
        if self.left < 0:
            notes.append(f"This took {self.used:.1f} s, over the budget: the runs could not be made fewer or shorter.")
        return notes


def plural(count: int, unit: str) -> str:
    return f"{count} {unit}{'' if count == 1 else 's'}"
