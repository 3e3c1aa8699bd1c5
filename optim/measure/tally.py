"""What really happened during a run: which optimisations ran, which did not and why, and what set-up cost.

Optimised code calls `count` as it runs. Code that stands in for it (a graph replay, an AOTI package)
repeats the counts that it recorded, so the numbers never come from the flags.
"""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from optim import hardware


@dataclass(eq=False)
class Cost:
    """The price of one thing built on first use. It outlives the run that paid it."""

    kind: str
    ms: float = 0.0
    gpu_bytes: int = 0
    evict: Callable[[], None] | None = field(default=None, repr=False)
    """Drops the thing from its cache, if it is in one. It is built again when it is next needed."""


@dataclass
class Tally:
    """Collects the events of the code run inside `with tally.active():`."""

    counts: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, str] = field(default_factory=dict)
    paid: list[Cost] = field(default_factory=list)
    """What was built during this run."""
    used: set[Cost] = field(default_factory=set)
    """What this run relied on, whenever it was built."""
    on_setup: Callable[[str], None] | None = None
    launches: dict[str, tuple[int, int]] | None = None
    """Set to `{}` and each `Graphed` step enters its (GPU kernels, launches from the host). Slows the run."""

    short_of_memory: bool = False
    """Something was skipped because the GPU was full, and will be tried again."""
    components: dict[str, Tally] = field(default_factory=dict)
    """What each component of a pipeline got. Their counts are in this tally's too."""

    @property
    def setup_ms(self) -> float:
        return sum(cost.ms for cost in self.paid)

    def adopt(self) -> None:
        """Be the active tally for as long as the current `contextvars` context lasts."""
        _active.set(self)

    @contextmanager
    def active(self) -> Iterator[Tally]:
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)


_active: ContextVar[Tally | None] = ContextVar("tally", default=None)


def current() -> Tally | None:
    return _active.get()


def count(name: str) -> None:
    if not torch.compiler.is_dynamo_compiling() and (tally := current()):
        tally.counts[name] += 1


def skip(name: str, reason: str) -> None:
    """Record that `name` was asked for and did not run. With no tally to read it, this warns."""
    if tally := current():
        tally.skipped.setdefault(name, reason)
    else:
        warnings.warn(f"{name} was skipped: {reason}", stacklevel=2)


def summary(error: BaseException) -> str:
    """The first line of an error, to give as a reason."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"


def use(*costs: Cost, cost: Cost | None = None) -> None:
    if tally := current():
        tally.used.update(costs if cost is None else (*costs, cost))


def repeat(recorded: Tally) -> None:
    """Enter the events of `recorded` again, for code that replays what it saw."""
    for name, reason in recorded.skipped.items():
        skip(name, reason)
    if tally := current():
        tally.counts.update(recorded.counts)
        tally.used.update(recorded.used)


@contextmanager
def aside() -> Iterator[Tally]:
    """Keep the counts of tracing, capturing or checking out of the run. Set-up is still charged to it."""
    outer = current() or Tally()
    with Tally(paid=outer.paid, on_setup=outer.on_setup).active() as inner:
        yield inner


@contextmanager
def setup(kind: str) -> Iterator[Cost]:
    """Measure one piece of set-up, less any other that is nested in it."""
    tally = current() or Tally()
    if tally.on_setup:
        tally.on_setup(kind)
    cost, earlier = Cost(kind), len(tally.paid)
    held = _settled_gpu_bytes()
    start = time.perf_counter()
    try:
        yield cost
    finally:
        nested = tally.paid[earlier:]
        cost.gpu_bytes += max(0, _settled_gpu_bytes() - held - sum(inner.gpu_bytes for inner in nested))
        cost.ms = (time.perf_counter() - start) * 1e3 - sum(inner.ms for inner in nested)
        tally.paid.append(cost)
        tally.used.add(cost)


def _settled_gpu_bytes() -> int:
    if not torch.cuda.is_initialized():
        return 0
    if not hardware.capturing():
        torch.cuda.synchronize()
    return torch.cuda.memory_allocated()
