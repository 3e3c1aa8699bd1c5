"""Reports, and their versioned JSON."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from optim.measure.ab import UNMEASURED, Speedup
from optim.measure.fidelity import Fidelity, Score
from optim.options import Options

FORMAT = "zerostream-report"
VERSION = 1


@dataclass(frozen=True)
class Context:
    """What was measured, where, and for how long."""

    workload: str
    model: str
    weights: str
    device: str
    dtype: str
    seed: int
    date: str
    versions: dict[str, str]
    step_name: str
    step_seconds: float | None
    steps: int
    rounds: int
    budget_seconds: float
    used_seconds: float
    notes: list[str]


@dataclass(frozen=True)
class Arm:
    """One set of switches. Figures are medians over its timed runs; GPU figures are None on a CPU."""

    switches: str
    engaged: list[str]
    skipped: dict[str, str]
    speedup: Speedup
    """Against the first arm."""
    steps_per_second: float
    """After the first chunk."""
    first_chunk_ms: float
    step_p50_ms: float
    step_p95_ms: float
    peak_memory_mb: float | None
    kernels_per_step: int | None
    launches_per_step: int | None
    setup: dict[str, float]
    """Milliseconds, by kind, of all that this arm relies on, whichever request paid for it."""
    streaming_ms: list[float]
    """The samples: for each round, the time from the first chunk to the last."""
    arrivals: list[tuple[float, int]]
    fidelity: Fidelity
    """Against the first arm."""

    @property
    def setup_ms(self) -> float:
        return sum(self.setup.values())


@dataclass(frozen=True, kw_only=True)
class Report:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"allow_inf_nan": False}
    kind: ClassVar[str]

    context: Context
    arms: list[Arm]
    floor: Fidelity | None
    """BF16 against float32, all switches off: the error that is accepted before any optimisation."""

    def __post_init__(self) -> None:
        if len(self.arms) < 2:
            raise ValueError("a report needs at least two arms")

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "kind": self.kind, **asdict(self)}

    def dumps(self) -> str:
        return json.dumps(self.to_json(), ensure_ascii=False, allow_nan=False) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """The app's Results tab opens this file."""
        Path(path).write_text(self.dumps(), encoding="utf-8")


@dataclass(frozen=True, kw_only=True)
class Comparison(Report):
    kind = "comparison"

    speedup: Speedup
    fidelity: Fidelity
    break_even_steps: int | None
    a: dict[str, Any]
    b: dict[str, Any]
    """The receipts of the two runs whose output is shown."""
    scores: list[Score] = field(default_factory=list)
    """Of A's and B's output, if they were asked for."""


@dataclass(frozen=True)
class Effect:
    """What one switch is worth."""

    switch: str
    alone: Speedup
    """Added to all-off."""
    in_all: Speedup
    """All-on against all-on without it."""
    fidelity: Fidelity
    verdict: Literal["ship", "skip", "inconclusive"]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Ablation(Report):
    kind = "ablation"

    effects: list[Effect]
    winner: str
    complete: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        Options.parse(self.winner)

    @property
    def snippet(self) -> str:
        """Code that applies the winning set. It reads `model` and defines `fast`."""
        return snippet(Options.parse(self.winner))

    def __str__(self) -> str:
        context, best = self.context, Options.parse(self.winner).names
        rows = [("Switch", "Added alone", "Within all-on", "Fidelity cost", "Verdict")]
        rows += [
            (e.switch, ratio(e.alone), ratio(e.in_all), fidelity_cost(e.fidelity), f"{e.verdict}. {e.reason}")
            for e in self.effects
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        speedups = [arm.speedup for arm in self.arms if best and arm.engaged == best]
        gain = f", {max(speedups, key=lambda speedup: speedup.ratio)}" if speedups else ""
        return "\n".join(
            [
                f"{context.model} in {context.dtype} on {context.device}: {context.rounds} rounds, with 95% intervals",
                *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
                f"Winning set: {self.winner}{gain}",
                *context.notes,
            ]
        )


def snippet(options: Options, workload: str | None = None) -> str:
    """`optim` code that applies `options` to someone's own `model`. It is the same for every workload."""
    return f'import optim\n\nfast = optim.accelerate(model, "{options}")'


def ratio(speedup: Speedup) -> str:
    if speedup == UNMEASURED:
        return "–"
    return f"{speedup.ratio:#.3g}× ({speedup.low:#.3g}–{speedup.high:#.3g})"


def fidelity_cost(fidelity: Fidelity) -> str:
    if fidelity.latent_error is not None:
        return f"error {fidelity.latent_error:.1%}" + ("" if fidelity.psnr is None else f", {fidelity.psnr:.0f} dB")
    return "–" if fidelity.kl is None else f"KL {fidelity.kl:.2g}"
