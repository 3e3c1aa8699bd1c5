"""`accelerate`: the switches on someone else's model, called as before."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import wraps
from types import MethodType
from typing import Any, Generic

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim.accelerator.calls import snapshot
from optim.accelerator.stock import StockModel
from optim.aot.store import Store
from optim.clone import M, clone
from optim.measure import tally
from optim.options import EXTRAS, Options

Use = Options | str | Iterable[str]

_ENTRIES = ("forward", "generate")
_ACCELERATOR, _OPTIONS, _REPLACED, _TABLES = _MARKS = ("_accelerator", "_accelerated_by", "_replaced", "_tables")


def accelerate(model: M, use: Use = "all", *, store: Store | None = None) -> M:
    """A clone of `model`, over the same weights, whose `forward` and `generate` run under the switches in `use`.

        fast = optim.accelerate(model, "all")
        fast.generate(**inputs, streamer=streamer)

    Nothing is built until the first call, so on ZeroGPU this can run at import. A switch that does not fit the model,
    the machine or a call is left out, and the tally says why.
    """
    return Accelerator(model, store).under(use)


class Accelerator(Generic[M]):
    """Makes clones of one model under different switches, which share all that is built for them."""

    def __init__(self, model: M, store: Store | None = None) -> None:
        if not isinstance(model, nn.Module):
            hint = " For a pipeline, pass its model, transformer or unet." if callable(model) else ""
            raise TypeError(f"Only a torch.nn.Module can be accelerated, and this is a {type(model).__name__}.{hint}")
        self.model, self._shared = _plain(model), _Shared(store)

    def under(self, use: Use) -> M:
        options = use if isinstance(use, Options) else Options.parse(use)
        fast = clone(self.model)
        if options.names:
            entries = [name for name in _ENTRIES if callable(getattr(fast, name, None))]
            replaced = {name: vars(fast)[name] for name in entries if name in vars(fast)}
            vars(fast).update({_ACCELERATOR: self._shared, _OPTIONS: options, _REPLACED: (replaced,)})
            for name in entries:
                vars(fast)[name] = MethodType(_entry(getattr(type(fast), name, nn.Module.forward), name), fast)
        return fast


class _Shared:
    """What has been built. It is built again when the weights, the mode or one of the model's own attributes change."""

    def __init__(self, store: Store | None) -> None:
        self.store, self.lock = store, threading.RLock()
        self.built: tuple[Any, StockModel] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, (self.store,)

    def __call__(self, fast: nn.Module) -> StockModel:
        held = vars(fast)
        if _TABLES not in held or held[_TABLES][0] is not fast._parameters:
            held[_TABLES] = [module._parameters for module in fast.modules()]
        weights = (weight for table in held[_TABLES] for weight in table.values() if weight is not None)
        state = (
            [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights],
            snapshot({key: held[key] for key in held if key[0] != "_" and key not in (*_ENTRIES, "generation_config")}),
        )
        if self.built is None or self.built[0] != state:
            self.built = None  # the old copies go before the new ones are made
            self.built = state, StockModel(_plain(fast), self.store)
        return self.built[1]


def _entry(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)  # transformers and diffusers read the signature
    def entry(fast: Any, *args: Any, **kwargs: Any) -> Any:
        shared, options = vars(fast)[_ACCELERATOR], vars(fast)[_OPTIONS]
        if reason := _obstacle(fast, name, (args, kwargs)):
            for switch in options.names:
                tally.skip(switch, reason)
            return getattr(_plain(fast), name)(*args, **kwargs)
        if options.fp8_attention:
            tally.skip("fp8_attention", EXTRAS["fp8_attention"])
        if options.predictor_graph and tally.current():  # part of `all`, so not worth a warning
            tally.skip("predictor_graph", "only a speech model has a code predictor")
        with shared.lock, torch.no_grad():  # graphs and caches serve one call at a time
            stock = shared(fast)
            if name == "forward":
                return stock.forward(options, args, kwargs)
            return stock.generate(options, getattr(fast, "generation_config", None), args, kwargs)

    return entry


def _obstacle(fast: nn.Module, name: str, given: Any) -> str | None:
    if torch._C._is_any_autocast_enabled():
        return "autocast is on, so cast the model instead"
    if name == "forward" and torch.is_grad_enabled():
        if fast.training:
            return "the model is in training mode with gradients on, so call eval()"
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in pytree.tree_leaves(given)):
            return "an input needs its gradient, and the switches are for inference"
    return None


def _plain(model: M) -> M:
    """A clone that is not accelerated, whether or not `model` is."""
    twin = clone(model)
    held = vars(twin)
    if _ACCELERATOR in held:
        (replaced,) = held[_REPLACED]
        for name in (*_MARKS, *_ENTRIES):
            held.pop(name, None)
        held.update(replaced)
    return twin
