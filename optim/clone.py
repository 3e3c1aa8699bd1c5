"""Structural clones: new module objects over the same weights, so a transform never touches its input."""

from __future__ import annotations

import copy
import traceback
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

M = TypeVar("M", bound=nn.Module)
Replace = Callable[[str, nn.Module], nn.Module | None]


def clone(model: M, replace: Replace = lambda name, module: None) -> M:
    """Copy the tree of `model`. Where `replace(name, copy)` returns a module, that takes the copy's place.

    Children are replaced before their parents. A module that appears twice is copied once.
    """
    return _visit("", model, replace, {})  # type: ignore[return-value]


# Not a closure: one that calls itself is a cycle, which would hold the originals until the next collection.
def _visit(name: str, module: nn.Module, replace: Replace, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    if module not in copies:
        twin = _shallow(module)
        vars(twin).update({key: _carried(key, held, module, twin) for key, held in vars(twin).items()})
        for key, child in module._modules.items():
            twin._modules[key] = None if child is None else _visit(f"{name}.{key}".lstrip("."), child, replace, copies)
        replacement = replace(name, twin)
        copies[module] = twin if replacement is None else replacement
    return copies[module]


def _shallow(module: M) -> M:
    if not parametrize.is_parametrized(module):
        return copy.copy(module)
    twin = object.__new__(type(module))  # such a module, as under `weight_norm`, refuses to be copied
    vars(twin).update(vars(module))
    return twin


def moved(model: M, device: torch.device) -> M:
    """A clone on `device`. `Module.to` would move the original too, since the two share their parameters."""
    result = clone(model)
    copies: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in result.modules():
        for table in (module._parameters, module._buffers):
            for key, held in table.items():
                if held is not None and held not in copies:
                    there = held.detach().to(device)
                    copies[held] = nn.Parameter(there, held.requires_grad) if isinstance(held, nn.Parameter) else there
                table[key] = None if held is None else copies[held]  # type: ignore[assignment]
    return result


def saving_pretrained() -> bool:
    """Whether a `save_pretrained` is asking for the state dict. Its folder will be read into the stock class.

    A transformed part may lie anywhere inside the model that is being saved, so it has no other way to know.
    """
    return any(frame.f_code.co_name == "save_pretrained" for frame, _ in traceback.walk_stack(None))


def _carried(key: str, held: object, module: nn.Module, twin: nn.Module) -> object:
    """An attribute as the twin should have it. A `forward` set on the instance would otherwise run the original."""
    if isinstance(held, dict | set) and key.startswith("_"):  # the tables of parameters, buffers, children and hooks
        return held.copy() if type(held) is OrderedDict else copy.copy(held)  # which is slow for that
    if isinstance(held, MethodType) and held.__self__ is module:
        return MethodType(held.__func__, twin)
    if isinstance(held, partial) and held.args and held.args[0] is module:
        return partial(held.func, twin, *held.args[1:], **held.keywords)
    if key == "_diffusers_hook" and not getattr(held, "hooks", True):  # it would put the twin's hooks on the original
        return type(held)(twin)  # type: ignore[call-arg]
    return held
