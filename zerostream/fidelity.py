"""How close one arm stays to another, teacher-forced."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from torch import Tensor

from optim.fidelity import divergence

MAX_KL = 0.05
"""Weight-only FP8 stays well under this, and a wrong kernel goes far over."""


@dataclass(frozen=True)
class Fidelity:
    """A figure is None where it does not apply, or came out non-finite."""

    acceptable: bool
    steps: int
    kl: float | None = None
    kl_p99: float | None = None
    top1: float | None = None
    codebooks: list[Fidelity] = field(default_factory=list)


@dataclass(frozen=True)
class Score:
    """A judgement of one arm's own output, such as its word error rate."""

    label: str
    value: float | None
    """A share, or None if it is withheld."""
    note: str
    """What was heard, or why the value is withheld."""


def token_fidelity(reference: Tensor, candidate: Tensor) -> Fidelity:
    """From logits [steps, ..., vocabulary]."""
    found = divergence(reference, candidate)
    if not math.isfinite(found.kl):
        return Fidelity(False, len(reference))
    return Fidelity(found.kl <= MAX_KL, len(reference), found.kl, found.kl_p99, found.top1)
