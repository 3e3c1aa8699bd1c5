"""What a run reports as it goes. All of it is plain data, because it may cross from one process to another."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Chunk:
    """A piece of output, as plain data."""

    steps: int


class Step:
    """Yielded once for each step taken. It is where the clock is read, and where a run can be cancelled."""


@dataclass(frozen=True)
class Ending:
    stop_reason: str
    details: dict[str, Any] = field(default_factory=dict)
    note: str | None = None


@dataclass(frozen=True)
class Status:
    """A line of progress, with the share of the job that is done where that is known."""

    message: str
    done: float | None = None


@dataclass(frozen=True)
class Delivery:
    """A chunk, with the run's progress at the moment it was ready."""

    chunk: Chunk
    steps: int
    elapsed_ms: float


Event = Step | Status | Chunk | Ending | Exception
"""What a step makes of a session. The last two end it."""
