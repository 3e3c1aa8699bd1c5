"""The receipt: what a run asked for, what it really got, and how fast it went."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from optim import Options, Tally
from optim.measure.tally import Cost


@dataclass(frozen=True)
class Receipt:
    """The run's own times leave out its set-up, its wait in the queue and its pauses."""

    workload: str
    model: str
    weights: str
    device: str
    dtype: str
    seed: int
    requested: list[str]
    engaged: list[str]
    skipped: dict[str, str]
    counters: dict[str, int]
    notes: list[str]
    setup_ms: float
    setup: dict[str, float]
    first_chunk_ms: float | None
    run_ms: float
    steps: int
    steps_per_second: float
    stop_reason: str
    peak_memory_mb: float | None
    details: dict[str, Any]
    """The workload's own fields, which sit beside the others in JSON."""
    queue_ms: float = 0.0
    """From the request's arrival to its first step."""
    paused_ms: float = 0.0
    """After that, the time that went to other requests, or to waiting for its own input or reader."""

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        details = fields.pop("details")
        return {**fields, **details}


def account(options: Options, tally: Tally, inapplicable: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Sort each requested switch into engaged or skipped, from the counters. Partly engaged is skipped."""
    engaged, skipped = [], {}
    for name in options.names:
        reason = inapplicable.get(name) or tally.skipped.get(name)
        if not tally.counts[name]:
            skipped[name] = reason or "the run ended before it came into use"
        elif reason:
            skipped[name] = f"ran only in part: {reason}"
        else:
            engaged.append(name)
    return engaged, skipped


def by_kind(costs: Iterable[Cost]) -> dict[str, float]:
    """Milliseconds of set-up for each kind: upload, transform, kernel, compile, load, capture."""
    totals: dict[str, float] = {}
    for cost in costs:
        totals[cost.kind] = round(totals.get(cost.kind, 0) + cost.ms, 2)
    return totals
