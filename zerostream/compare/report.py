"""Reports, and their versioned JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from optim import Options, Speedup
from zerostream.core.errors import RequestError
from zerostream.core.fidelity import Fidelity, Score

FORMAT = "zerostream-report"
VERSION = 1
MAX_BYTES = 5_000_000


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


def _modest_int(digits: str) -> int:
    if len(digits) > 20:
        raise ValueError("a whole number in it has more than 20 digits")
    return int(digits)


def load(path: str | Path) -> Comparison | Ablation:
    """Read a saved report. Anything wrong with the file is a RequestError that says what."""
    from pydantic import TypeAdapter, ValidationError

    path = Path(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path.name} is too large to be a report: the limit is {MAX_BYTES // 10**6} MB.")
        content = json.loads(path.read_bytes(), parse_int=_modest_int)
        json.dumps(content, ensure_ascii=False).encode()  # JSON can spell half a character, which nothing can print
    except OSError as error:
        raise RequestError(f"{path.name} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path.name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise RequestError(f"{path.name} is not a zerostream report.")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise RequestError(
            f"{path.name} is from a newer zerostream (format {version}; this one reads {VERSION}): upgrade."
        )
    kind: Any = next((kind for kind in (Comparison, Ablation) if kind.kind == content.get("kind")), None)
    if version != VERSION or kind is None:
        raise RequestError(f"{path.name} is a malformed report: its version or kind is missing or unknown.")
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:80] or "report"
        raise RequestError(f"{path.name} is a malformed report: {where}: {first['msg']}.") from error
