"""Packages that serve a range of sizes. AOTI checks none, so each carries the condition that it was compiled under."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def family(values: Iterable[Any]) -> tuple[Any, ...]:
    """`signature`, less the sizes that can vary. Tracing always freezes a size of 0 or 1."""
    return tuple(
        (tuple(size if size < 2 else None for size in v.shape), v.dtype, v.device.type)
        if isinstance(v, Tensor)
        else repr(v)
        for v in values
    )


def free(tensor: Tensor) -> dict[int, Any]:
    """For `torch.export`: let every size vary that the block does not pin."""
    return {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1}


def condition(program: torch.export.ExportedProgram, count: int) -> str:
    """All that was assumed of the sizes of the last `count` inputs. Ask after compiling, which assumes more."""
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for tensor in inputs[len(inputs) - count :] for size in tensor.shape]
    return inputs[-1].fake_mode.shape_env.produce_guards_expression(sizes, ignore_static=False) or "True"


def holds(condition: str, tensors: Sequence[Tensor]) -> bool:
    """The condition is Python, and as much to be trusted as the native code that it came with."""
    sizes = {f"t{index}": size for index, size in enumerate(size for tensor in tensors for size in tensor.shape)}
    return bool(eval(condition, {"math": math, "torch": torch, "L": sizes}))
