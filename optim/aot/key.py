"""Everything that tracing a block freezes, and so everything that its package must be keyed on."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from optim.aot.store import digest
from optim.clone import clone

CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device, Enum)
"""The Python values that mean the same in every process."""

NEVER_TRACED = ("graphs", "measure/ab.py", "aot/loader.py", "aot/store.py", "moved.py", "options.py", "variants.py")
"""What no block calls into. Every other file of this library counts, so a new one cannot be forgotten."""

INDEX = "layer_idx"
"""transformers numbers its layers, to find their place in a cache. That alone should not cost a package each."""

_GIVEN = {"torch", *sys.stdlib_module_names}  # torch has its own place in the target
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BOOKKEEPING = set(vars(nn.Module())) - {"training"}


def label(block: nn.Module) -> str:
    """The readable part of a package's name."""
    quantised = any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors_of(block).values())
    return type(block).__name__ + (".fp8" if quantised else "")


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


def settings(block: nn.Module) -> list[Any]:
    """The Python values in `block`, down to those of a config or an attention processor that it holds."""
    return [
        (
            type(part).__qualname__,
            _describe({key: value is None if key == INDEX else value for key, value in _attributes(part).items()}),
            [_describe(hook) for table in _HOOKS for hook in vars(part)[table].values()],
        )
        for part in block.modules()
    ]


def unnumbered(block: nn.Module) -> nn.Module:
    """A clone to trace, which fails if the index that `settings` leaves out does matter."""
    twin = clone(block)
    for part in twin.modules():
        if vars(part).get(INDEX) is not None:
            vars(part)[INDEX] = _UnknownIndex()
    return twin


def code_version(block: nn.Module) -> str:
    """A digest of the files that define the block's parts, and of this library's that it may call into."""
    held = [value for part in block.modules() for value in (part, *_attributes(part).values())]
    classes = {base for value in held if callable(value) for base in type(value).__mro__}
    ours = (cls for cls in classes if cls.__module__.partition(".")[0] not in _GIVEN)
    return _digest_files(frozenset(inspect.getfile(cls) for cls in ours))


@cache
def _digest_files(sources: frozenset[str]) -> str:
    root = Path(__file__).parents[1]
    library = [
        path for path in root.rglob("*.py") if not any(path.is_relative_to(root / part) for part in NEVER_TRACED)
    ]
    return digest(sorted({digest(path.read_bytes()) for path in (*library, *map(Path, sources))}))


def _attributes(part: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(part).items() if key not in _BOOKKEEPING}


def _describe(value: Any, depth: int = 3) -> Any:
    if isinstance(value, CONSTANTS):
        return value
    if isinstance(value, Mapping):
        return sorted(((_describe(key, depth), _describe(held, depth)) for key, held in value.items()), key=repr)
    if isinstance(value, set | frozenset):
        return sorted((_describe(held, depth) for held in value), key=repr)
    if isinstance(value, list | tuple):
        return [_describe(held, depth) for held in value]
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__qualname__
    opaque = not depth or isinstance(value, Tensor | nn.Module)
    fields = {} if opaque else getattr(value, "__dict__", {})
    # Where a config was read from changes nothing, and differs between the machine that builds and the one that runs.
    kept = {key: held for key, held in fields.items() if key not in ("_name_or_path", "_commit_hash")}
    return type(value).__qualname__, _describe(kept, depth - 1)


class _UnknownIndex:
    def _refuse(self, *other: object) -> NoReturn:
        raise TypeError(f"the block computes with its {INDEX}, so the layers cannot share a package")

    __bool__ = __index__ = __float__ = __hash__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _refuse
