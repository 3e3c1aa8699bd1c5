"""The fused operations. On a GPU each is one Triton kernel; elsewhere its torch reference runs.

Triton is imported only when a GPU tensor arrives, because CPU builds of torch come without it.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType

from torch import Tensor

from optim.moved import MOVED

MAX_SAMPLED = 4096
"""The largest vocabulary that the sampling kernel holds in one block. A larger one is read in groups."""


def for_tensor(x: Tensor, family: str = "decode") -> ModuleType:
    """The module that has the functions of `<family>/reference.py` for the device of `x`."""
    return _module(family, "gpu" if x.is_cuda else "reference")


@cache
def _module(family: str, name: str) -> ModuleType:
    return import_module(f"{__name__}.{family}.{name}")


__getattr__ = MOVED.getter(__name__)
