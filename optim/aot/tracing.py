"""From a block and one call of it to a package."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim.aot import key as cache_key
from optim.aot import sizes
from optim.aot.loader import annotate, forbid_executable_stack
from optim.measure import tally

INDUCTOR = {
    "emulate_precision_casts": True,  # round BF16 where eager code does
    "cpp.vec_isa_ok": True,  # trust the CPU's flags: proving each one with a trial build takes many seconds
}


class Unfit(Exception):
    """No package could do what the block does. The message completes the sentence "The block ..."."""


class Writes(Unfit):
    """Only a package for exact sizes and strides could."""


class Weightless(nn.Module):
    """`block` as a function of tensors alone: its weights, then the tensors among its arguments."""

    def __init__(
        self,
        block: nn.Module,
        names: list[str],
        leaves: Sequence[Any],
        nesting: pytree.TreeSpec | None,
        read_only: bool = False,
    ) -> None:
        super().__init__()

        def call(tensors: Sequence[Tensor]) -> Any:
            given = iter(tensors[len(names) :])
            filled = tuple(next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
            args, kwargs = (filled, {}) if nesting is None else pytree.tree_unflatten(filled, nesting)
            versions = [tensor._version for tensor in tensors if read_only]
            result = torch.func.functional_call(block, dict(zip(names, tensors, strict=False)), args, kwargs)
            if nesting is not None and list(map(id, pytree.tree_leaves((args, kwargs)))) != list(map(id, filled)):
                raise Unfit("changes a list or a dict that it is given")
            if versions != [tensor._version for tensor in tensors if read_only]:
                raise Writes("writes to a tensor that it is given")
            return result

        self.call = call

    def forward(self, *tensors: Tensor) -> Any:
        return self.call(tensors)


@torch.inference_mode(False)
def build(
    block: nn.Module, leaves: Sequence[Any], nesting: pytree.TreeSpec | None, path: Path, dynamic: bool
) -> dict[str, int]:
    """Write the package, and return the counts that were traced into it.

    A `dynamic` one takes contiguous arguments of any size that meets its condition, and writes to none.
    """
    from torch._inductor import aoti_compile_and_package

    with torch.no_grad(), tally.aside() as traced, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated parts
        program, arguments = export(block, leaves, nesting, dynamic)
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(INDUCTOR))
    forbid_executable_stack(path)
    annotate(path, condition=sizes.condition(program, arguments) if dynamic else "True", skipped=traced.skipped)
    return dict(traced.counts)


def export(
    block: nn.Module, leaves: Sequence[Any], nesting: pytree.TreeSpec | None, dynamic: bool
) -> tuple[torch.export.ExportedProgram, int]:
    """The program, and how many of its inputs are arguments and not weights."""
    weights = {name: weight.detach() for name, weight in cache_key.tensors_of(block).items()}
    # Copies, because compiling may run kernels that write to their inputs, and one of those is a live cache.
    given = [
        leaf.detach().clone(memory_format=torch.contiguous_format) if dynamic else strided_copy(leaf)
        for leaf in leaves
        if isinstance(leaf, Tensor)
    ]
    examples, twin = (*weights.values(), *given), cache_key.unnumbered(block)
    shapes = {"tensors": (*[None] * len(weights), *map(sizes.free, given))} if dynamic else None
    function, before = Weightless(twin, list(weights), leaves, nesting, dynamic), cache_key.settings(twin)
    program = torch.export.export(function, examples, dynamic_shapes=shapes, strict=False)
    if dynamic and cache_key.settings(twin) != before:
        raise Unfit("changes its own attributes")
    if examples[0].is_cuda and any(node.target is torch.ops.higher_order.cond for node in program.graph.nodes):
        raise NotImplementedError("torch.cond is not supported")  # see LoadedPackage: one call loads it all
    return program, len(given)


def strided_copy(tensor: Tensor) -> Tensor:
    """With the same strides, which `clone` gives up for a slice or a broadcast, and which a package freezes."""
    if not tensor.numel():
        return tensor.detach().clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).detach()
