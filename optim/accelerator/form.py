"""A model under one set of switches: a clone for the user to change, whose calls go to what is built from it."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim import hardware
from optim.accelerator import adapters
from optim.accelerator.calls import NOT_YET
from optim.accelerator.pipelines import P, components, is_autoencoder
from optim.accelerator.state import ModuleState, Sample
from optim.accelerator.stock import StockModel, skip
from optim.accelerator.transforms import Packages
from optim.aot.store import Store
from optim.clone import M, clone
from optim.measure import tally
from optim.options import Options

ENTRIES = ("forward", "generate", "encode", "decode")
MERGES = ("fuse_lora", "unfuse_lora", "merge_adapter", "unmerge_adapter", "merge_and_unload")
_FORM = "_accelerated"
_IGNORED = frozenset((*ENTRIES, *MERGES, _FORM, "generation_config"))


class Shared:
    """What has been built for the forms of one model. It is built again when anything in the calling form differs."""

    def __init__(self, store: Store | None) -> None:
        self.packages, self.lock = Packages(store), threading.RLock()
        self.stock: StockModel | None = None
        self.source: tuple[Any, ...] = (None, None, None)
        """The state, the tensors and the LoRA scale that `stock` was built from."""
        self.sample = Sample([])

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.packages.store,)

    def built(self, fast: nn.Module, state: ModuleState, scale: float, copies: bool) -> StockModel:
        """With `copies`, the call will use copies of the weights, which a write to those would leave behind."""
        if state.value is not self.source[0] and state.value == self.source[0]:
            state.value = self.source[0]
        stock, adapted = self.stock, self.stock is not None and self.stock.adapted
        same = state.value is self.source[0] and (state.tensors(), scale if adapted else 1) == self.source[1:]
        if stock is None or not same or ((copies or adapted) and not hardware.capturing() and self.sample.changed()):
            self.stock = stock = None  # the old copies go before the new ones are made
            self.sample = Sample(state.parameters)
            self.stock = stock = StockModel(plain(fast), self.packages, scale)
            self.source = state.value, state.tensors(), scale if stock.adapted else 1
        return stock


@dataclass
class Form:
    shared: Shared
    options: Options
    component: str
    unsuited: Mapping[str, str]
    original: Callable[[], nn.Module | None]
    adapters: Any
    """The original's, when it was cloned."""
    replaced: dict[str, Any] = field(default_factory=dict)
    state: ModuleState | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Form, (self.shared, self.options, self.component, self.unsuited, type(None), None, self.replaced)

    def call(self, fast: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = replace(self.options, **dict.fromkeys(self.unsuited, False))
        self._check_original(fast)
        if reason := _obstacle(fast, name, args, kwargs):
            skip(options, reason)
            return getattr(plain(fast), name)(*args, **kwargs)
        with self.shared.lock, torch.no_grad():  # graphs and caches serve one call at a time
            if self.state is None or self.state.modules_changed(fast) or self.state.objects_changed():
                adapters.settle(fast)
                self.state = ModuleState(fast, _IGNORED)
            copies = options.fp8 or options.int8 or name == "generate"
            stock = self.shared.built(fast, self.state, adapters.call_scale(kwargs), copies)
            if name == "generate":
                result = stock.generate(options, getattr(fast, "generation_config", None), args, kwargs)
            else:
                result = stock.forward(options, args, kwargs, name)
            if self.state.objects_changed() and not self.state.modules_changed(fast):  # the call's own doing
                self.state = ModuleState(fast, _IGNORED)
                self.shared.source = self.state.value, *self.shared.source[1:]
            return result

    def account(self, own: tally.Tally) -> None:
        """Pass on what one call did, with a reason for every switch that it did not use."""
        outer, asked = tally.current(), self.options.names
        for switch in asked:
            if switch in self.unsuited:
                own.skipped[switch] = self.unsuited[switch]
            elif switch == "predictor_graph":
                own.skipped[switch] = "only a speech model has a code predictor"
            elif switch != "steady_graph" and not own.counts[switch]:
                own.skipped.setdefault(switch, "this call used nothing that it changes")
        for switch, reason in own.skipped.items():
            expected = switch == "predictor_graph" or switch in self.unsuited or reason == NOT_YET
            minor = bool(self.unsuited) and switch in asked  # a minor component has only its own account
            if not (minor if outer else expected):
                tally.skip(switch, f"{self.component}: {reason}" if self.component else reason)
        if outer is not None:
            outer.counts.update(own.counts)
            outer.used.update(own.used)
            outer.short_of_memory |= own.short_of_memory
        if outer is not None and self.component:
            part = outer.components.setdefault(self.component, tally.Tally())
            part.counts.update(own.counts)
            part.skipped = own.skipped | part.skipped

    def _check_original(self, fast: nn.Module) -> None:
        original = self.original()
        if original is not None and adapters.summary(original) not in (self.adapters, adapters.summary(fast)):
            tally.skip("adapters", "the original's were changed after accelerate: change those of what it returned")


def form(model: M, shared: Shared, options: Options, component: str, unsuited: Mapping[str, str]) -> M:
    fast = plain(model)
    for part in fast.modules():  # or weighting a LoRA here would weight it in the original
        vars(part).update({key: copy.copy(held) for key, held in vars(part).items() if type(held) in (list, dict)})
    names = [name for name in ENTRIES[: 4 if is_autoencoder(fast) else 2] if callable(getattr(fast, name, None))]
    if options.names:
        # An offloading hook calls `_old_forward`, and puts that back as `forward` whenever a pipeline renews it.
        hooked = "_hf_hook" in vars(fast) and isinstance(fast.forward, partial)
        slots = {name: "_old_forward" if hooked and name == "forward" else name for name in names}
        replaced = {name: vars(fast)[slot] for name, slot in slots.items() if slot in vars(fast)}
        held = Form(shared, options, component, unsuited, weakref.ref(model), adapters.summary(model), replaced)
        vars(fast)[_FORM] = held
        for name, slot in slots.items():
            vars(fast)[slot] = MethodType(_entry(getattr(type(fast), name, nn.Module.forward), name), fast)
    return merging_apart(fast)


def merging_apart(fast: P) -> P:
    """Have a model or a pipeline merge its adapters into weights of its own, and not those that it shares."""
    for name in MERGES:
        if callable(getattr(fast, name, None)):
            vars(fast)[name] = MethodType(_merge(name), fast)
    return fast


def plain(model: M) -> M:
    """A clone that is not accelerated, whether or not `model` is."""
    twin = clone(model)
    if (held := vars(twin).pop(_FORM, None)) is not None:
        for name in (*ENTRIES, *MERGES):
            vars(twin).pop(name, None)
        vars(twin).update({name: _carried(own, twin) for name, own in held.replaced.items()})
    return twin


def _carried(function: Any, twin: nn.Module) -> Any:
    """A `forward` that was set on the instance, for `twin`."""
    mine = isinstance(function, MethodType) and type(function.__self__) is type(twin)
    return MethodType(function.__func__, twin) if mine else function


def _entry(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)  # transformers and diffusers read the signature
    def entry(fast: Any, *args: Any, **kwargs: Any) -> Any:
        held, outer = vars(fast)[_FORM], tally.current()
        with tally.aside() as own:
            own.launches = outer.launches if outer else None
            result = held.call(fast, name, args, kwargs)
        held.account(own)
        return result

    return entry


def _merge(name: str) -> Callable[..., Any]:
    def merge(fast: Any, *args: Any, **kwargs: Any) -> Any:
        for part in components(fast).values():
            adapters.unshare(part)
        inherited = getattr(type(fast), name, None)
        return inherited(fast, *args, **kwargs) if inherited else fast.__getattr__(name)(*args, **kwargs)

    return merge


def _obstacle(fast: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if torch._C._is_any_autocast_enabled():
        return "autocast is on, so cast the model instead"
    if type(vars(fast).get("_hf_hook")).__name__ == "CpuOffload":
        return "the model is offloaded between calls, and what the switches build would stay on the GPU"
    if kwargs.get("adapter_names") is not None:
        return "each row has an adapter of its own"
    if name != "generate" and torch.is_grad_enabled():
        if fast.training:
            return "the model is in training mode with gradients on, so call eval()"
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in pytree.tree_leaves((args, kwargs))):
            return "an input needs its gradient, and the switches are for inference"
    return None
