"""The receipt: what a run asked for, what it really got, and how fast it went."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from optim.measure.rounds import account as account
from optim.measure.rounds import by_kind as by_kind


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
