"""Structural clones: new module objects over the same weights, so a transform never touches its input."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def clone(model: M, replace: Callable[[str, nn.Module], nn.Module | None] = lambda name, module: None) -> M:
    """Copy the tree of `model`. Where `replace(name, copy)` returns a module, that takes the copy's place.

    Children are replaced before their parents. A module that appears twice is copied once.
    """
    copies: dict[nn.Module, nn.Module] = {}

    def visit(name: str, module: nn.Module) -> nn.Module:
        if module not in copies:
            twin = copy.copy(module)
            vars(twin).update({key: copy.copy(held) for key, held in vars(module).items() if _is_registry(key, held)})
            for key, child in module._modules.items():
                twin._modules[key] = None if child is None else visit(f"{name}.{key}".lstrip("."), child)
            replacement = replace(name, twin)
            copies[module] = twin if replacement is None else replacement
        return copies[module]

    return visit("", model)  # type: ignore[return-value]


def _is_registry(key: str, value: object) -> bool:
    """A module's tables of parameters, buffers, children and hooks."""
    return key.startswith("_") and isinstance(value, dict | set)
