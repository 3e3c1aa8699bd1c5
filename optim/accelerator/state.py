"""Telling whether anything in someone else's model has changed since its fast forms were built from it."""

from __future__ import annotations

import copy
from collections import defaultdict
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from optim.aot.key import CONSTANTS

DEPTH, LONGEST = 5, 512
"""How far into an attribute, and into how long a collection, a change is looked for."""
SAMPLED = 256
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_IDLE = set(vars(nn.Module())) - {"training", *_TABLES, *_HOOKS}


class ModuleState:
    """`value` is all that the host knows of the modules of `model`, and is equal for its clones.

    Making it takes a tenth of a second for a large model. So it also keeps a shallow copy of each table that it met,
    and comparing those, which Python does in C, tells in a millisecond or two whether it is still true.
    """

    def __init__(self, model: nn.Module, ignored: frozenset[str]) -> None:
        """The attributes in `ignored`, and its own hooks, are not the concern of `model`'s copies."""
        self._ignored = ignored | {*_HOOKS}
        self._own: list[Any] = []
        self._held: list[Any] = []
        self._seen: dict[int, Any] = {id(part): name for name, part in model.named_modules()}
        self._top = self._attributes(model)
        self.value = [self._module(self._top if part is model else vars(part)) for part in model.modules()]
        self._copies = [list(map(copy.copy, tables)) for tables in (self._own, self._held)]
        self.parameters = list(model.parameters())
        self._placed = [*self.parameters, *model.buffers()]
        self._counted = [weight for weight in self.parameters if not weight.is_inference()]
        del self._seen

    def modules_changed(self, model: nn.Module) -> bool:
        return _differ(self._attributes(model), self._top) or _differ(self._own, self._copies[0])

    def objects_changed(self) -> bool:
        """Those that the modules hold, such as lists, configs and attention processors."""
        return _differ(self._held, self._copies[1])

    def tensors(self) -> list[Any]:
        """Where each lies, and how often each parameter has been written to."""
        return [*map(Tensor.data_ptr, self._placed), *map(attrgetter("_version"), self._counted)]

    def _attributes(self, model: nn.Module) -> dict[str, Any]:
        return {key: held for key, held in vars(model).items() if key not in self._ignored}

    def _module(self, held: dict[str, Any]) -> list[Any]:
        self._own += [held, *(held[key] for key in (*_TABLES, *_HOOKS) if key in held)]
        found: list[Any] = []
        for key, value in held.items():
            if key in (*_TABLES, *_HOOKS):
                entries = value.items() if isinstance(value, dict) else ()  # a scripted module's are not
                found.append([(name, self._describe(entry, 0)) for name, entry in entries])
            elif key == "_diffusers_hook":  # a pipeline adds an empty one, and a full one changes at every step
                self._own.append(value.hooks)
                found += [list(value.hooks)] if value.hooks else []
            elif key not in _IDLE:
                found.append([key, self._describe(value, 0 if key == "_hf_hook" else DEPTH)])
        return found

    def _describe(self, value: Any, depth: int) -> Any:
        if isinstance(value, CONSTANTS):
            return value
        if id(value) in self._seen:
            return self._seen[id(value)]
        if isinstance(value, MethodType):
            return value.__func__
        if isinstance(value, Tensor) or not depth:
            return _Same(value)
        if isinstance(value, dict | list | set | tuple):
            self._held += [value] if len(value) <= LONGEST else []
            parts = value.items() if isinstance(value, dict) else value
            return [self._describe(part, depth - 1) for part in list(parts)] if len(value) <= LONGEST else len(value)
        if isinstance(value, type | FunctionType | ModuleType | nn.Module) or not hasattr(value, "__dict__"):
            return _Same(value)
        self._seen[id(value)] = type(value)
        return _Same(value), self._describe(vars(value), depth)


class _Same:
    """Equal only for one object. It holds that, so no other can take its address."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.held is other.held


def _differ(now: object, before: object) -> bool:
    try:
        return now != before
    except (RuntimeError, ValueError):  # another tensor or array, which has no single answer to `==`
        return True


class Sample:
    """A little of each weight. A write through `.data`, which is how adapters are merged, leaves no other trace."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self._views: dict[torch.device, list[Tensor]] = defaultdict(list)
        for weight in weights:
            if type(weight) is nn.Parameter and weight.is_contiguous() and weight.numel() and not weight.is_meta:
                start = max(0, weight.numel() - SAMPLED) // 2
                self._views[weight.device].append(weight.detach().view(-1)[start : start + SAMPLED].view(torch.uint8))
        self._values = [torch.cat(views) for views in self._views.values()]

    def changed(self) -> bool:
        return not all(map(torch.equal, map(torch.cat, self._views.values()), self._values))
