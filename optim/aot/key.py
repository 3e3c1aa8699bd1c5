"""Everything that tracing a block freezes, and so everything that its package must be keyed on."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from optim.aot.describe import CONSTANTS as CONSTANTS
from optim.aot.describe import Description, file_digest
from optim.aot.store import digest
from optim.clone import clone

NEVER_TRACED = (
    *("accelerator", "graphs", "aot/loader.py", "aot/store.py", "moved.py", "options.py", "variants.py"),
    *(f"measure/{name}.py" for name in ("ab", "ablation", "budget", "fidelity", "report", "rounds", "verdicts")),
)
"""What no block calls into. Every other file of this library counts, so a new one cannot be forgotten."""

INDEX = "layer_idx"
"""transformers numbers its layers, to find their place in a cache. That alone should not cost a package each."""


def label(block: nn.Module) -> str:
    """The readable part of a package's name."""
    dtypes = {tensor.dtype for tensor in tensors_of(block).values()}
    return type(block).__name__ + ".fp8" * (torch.float8_e4m3fn in dtypes) + ".int8" * (torch.int8 in dtypes)


def tensors_of(block: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers, and tensors held as plain attributes, which would otherwise be baked in."""
    loose = {
        f"{name}.{key}".lstrip("."): value
        for name, part in block.named_modules()
        for key, value in vars(part).items()
        if isinstance(value, Tensor)
    }
    return {**dict(block.named_parameters()), **dict(block.named_buffers()), **loose}


def signature(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple((v.shape, v.stride(), v.dtype, v.device.type) if isinstance(v, Tensor) else repr(v) for v in values)


def settings(block: nn.Module, description: Description | None = None) -> list[Any]:
    """The Python values in `block`, down to those of a config, a partial or a closure that it holds."""
    describe = description or Description(block.modules())
    return [
        (name, type(part).__qualname__, describe.fields(_attributes(part)), describe.hooks(part))
        for name, part in block.named_modules(remove_duplicate=False)
    ]


def unnumbered(block: nn.Module) -> nn.Module:
    """A clone to trace, which fails if the index that `settings` leaves out does matter."""
    twin = clone(block)
    for part in twin.modules():
        if vars(part).get(INDEX) is not None:
            vars(part)[INDEX] = _UnknownIndex()
    return twin


def code_version(block: nn.Module) -> str:
    """A digest of the block's classes with all that they reach, and of this library's files."""
    describe = Description()
    return digest([describe(type(part)) for part in block.modules()], _library(), torch.get_default_dtype())


def is_complete(block: nn.Module) -> bool:
    """Whether the key covers all that the block can do. If not, its package must be checked against it."""
    describe = Description(block.modules())
    settings(block, describe)
    for part in block.modules():
        describe(type(part))
    return describe.complete


@cache
def _library() -> str:
    root = Path(__file__).parents[1]
    files = (path for path in root.rglob("*.py") if not any(path.is_relative_to(root / part) for part in NEVER_TRACED))
    return digest(sorted(file_digest(str(path)) or "" for path in files))


def _attributes(part: nn.Module) -> dict[str, Any]:
    held = {key: value for key, value in vars(part).items() if not isinstance(value, Tensor)}
    return {**held, INDEX: held[INDEX] is None} if INDEX in held else held


class _UnknownIndex:
    def _refuse(self, *other: object) -> NoReturn:
        raise TypeError(f"the block computes with its {INDEX}, so the layers cannot share a package")

    __bool__ = __index__ = __float__ = __hash__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _refuse
