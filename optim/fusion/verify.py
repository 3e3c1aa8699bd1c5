"""The one check that every fused form passes before it may stand in for its original."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from optim.hardware import Unavailable, out_of_memory
from optim.measure import tally

TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The relative error at which a fused layer is refused."""


def noise(*shape: int) -> Tensor:
    """The same random input at every check, which leaves the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)).item()


@contextmanager
def refusing(problem: str, *expected: type[Exception]) -> Iterator[None]:
    """Whatever someone else's model raises is a reason to refuse it, except running out of memory, which passes.

    An error of an `expected` type is how `problem` shows itself, and has nothing to add to it.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, Unavailable | MemoryError) or out_of_memory(error):
            raise
        raise Unavailable(problem if isinstance(error, expected) else f"{problem} ({tally.summary(error)})") from error


def verify(
    found: Tensor,
    expected: Tensor,
    tolerance: float | None = None,
    problem: str = "the fused layer differs from the original",
) -> None:
    """Raises `Unavailable` unless the two agree, by default to the tolerance of their dtype. NaN never agrees."""
    error = relative_error(found, expected)
    if not error <= (TOLERANCE[expected.dtype] if tolerance is None else tolerance):
        raise Unavailable(f"{problem} (relative error {error:.2g})")
