"""A model that runs its own `forward` and `generate`, over transformed parts and inside graphs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim import hardware
from optim.accelerator import adapters, transforms
from optim.accelerator.calls import NOT_YET, REMEMBERED, GraphedCalls
from optim.accelerator.generate import ChatModel, is_chat_model
from optim.accelerator.pipelines import comes_from
from optim.accelerator.transforms import Packages
from optim.aot.compiler import withheld
from optim.aot.key import CONSTANTS, signature
from optim.clone import clone
from optim.measure import tally
from optim.options import Options

COMPILED_SHAPES, SIGHTINGS = 4, 3
"""A compile takes up to a minute. The first call gets one at once. A few others that its package does not serve,
such as those with a mask or another batch, get one once they have come this often."""

_captures = itertools.count(1)


class Forward:
    """One module's `forward`, or another of its methods, under any switches."""

    def __init__(self, module: nn.Module, packages: Packages, scale: float = 1.0) -> None:
        self.module, self.variants = module, transforms.variants(module, packages, scale)
        self.hooked = transforms.hook_obstacle(module)
        self.graphs, self.failures = GraphedCalls(one_pool=True), dict[Options, str]()
        self.sightings, self.compiled = Counter[Any](), set[Any]()
        self.settled = set[Any]()
        """The calls that are not waiting for a compile."""

    def __call__(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "forward") -> Any:
        if options in self.failures:
            skip(options, self.failures[options])
            return getattr(self.module, method)(*args, **kwargs)
        leaves, variant = pytree.tree_leaves((args, kwargs)), self.variants[options]
        call = method, signature(leaf for leaf in leaves if isinstance(leaf, Tensor))
        held = self._withheld(call) if options.aoti else None
        eager = self.hooked or (NOT_YET if held == NOT_YET and (options, call) not in self.settled else None)
        counted = tally.current() or tally.Tally()
        paid = len(counted.paid)
        if options.steady_graph and eager:
            tally.skip("steady_graph", eager)
        try:
            with withheld(held):
                if options.steady_graph and not eager:
                    return self.graphs(variant, args, kwargs, method)
                return getattr(variant, method)(*args, **kwargs)
        except Exception as error:
            repeatable = all(isinstance(leaf, (Tensor, *CONSTANTS)) for leaf in leaves)
            if variant is self.module or hardware.out_of_memory(error) or not repeatable:
                raise
            reason = f"the transformed model failed ({tally.summary(error)})"
        finally:
            if options.aoti and counted.skipped.get("aoti") != NOT_YET:
                self.settled.add((options, call))
            if any(cost.kind == "compile" for cost in counted.paid[paid:]):
                self.compiled.add(call)
        result = getattr(self.module, method)(*args, **kwargs)  # if the arguments were at fault, this says so
        self.failures[options] = reason
        skip(options, reason)
        return result

    def _withheld(self, call: tuple[str, Any]) -> str | None:
        """Why this call may not compile, if it finds no package that serves it."""
        if len(self.sightings) >= REMEMBERED:
            self.sightings.clear()
            self.settled.clear()
        self.sightings[call] += 1
        if call in self.compiled or not any(method == call[0] for method, _ in self.compiled):
            self.compiled.add(call)
            return None
        if len(self.compiled) >= COMPILED_SHAPES:
            return f"{COMPILED_SHAPES} kinds of call are compiled already, and no package serves this one"
        return NOT_YET if self.sightings[call] < SIGHTINGS else None


class StockModel:
    """An encoder-decoder is two models. Its encoder sees many rows of one shape, so it gets `aoti` and a graph.
    Its decoder sees one row at a time, so it gets the 8-bit weights, and a graph of its step.
    """

    def __init__(self, model: Any, packages: Packages, scale: float = 1.0) -> None:
        self.model, self.packages, self.encoder_name = model, packages, transforms.encoder_name(model)
        self.encoder = Forward(model.get_encoder(), packages) if self.encoder_name else None
        self.whole = Forward(model, packages, scale if comes_from(model, "diffusers") else 1.0)
        self.adapted = any(map(adapters.is_adapter, model.modules()))
        self.hosts: dict[tuple[Options, nn.Module], Any] = {}
        self.step_failure: str | None = None

    def forward(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "forward") -> Any:
        if self.encoder is None:
            return self.whole(options, args, kwargs, method)
        return self._host(options).forward(*args, **kwargs)

    def generate(self, options: Options, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.chat, ChatModel):
            return self.chat.generate(options, config, args, kwargs, cache(lambda: self._host(options)))
        if self.chat:
            tally.skip("decoder", self.chat)
        if options.aoti and self.encoder is None:
            tally.skip("aoti", "under generate the layers are given a cache, which a package cannot take")
        host = self._host(options)
        host.generation_config = config
        if not options.steady_graph:
            return host.generate(*args, **kwargs)
        if reason := self.step_failure or self.whole.hooked or _static_cache_obstacle(host, args, kwargs):
            tally.skip("steady_graph", reason)
            return host.generate(*args, **kwargs)
        # With a static cache, transformers asks for a compiled form of its step. Each call has a cache of its own.
        graphs = GraphedCalls(lambda value: getattr(value, "is_compileable", False))
        host.get_compiled_call = lambda config: lambda *given, **named: graphs(host, given, named)
        try:
            return host.generate(*args, **{**kwargs, "cache_implementation": "static"})
        finally:
            del host.get_compiled_call
            self.step_failure = next(iter(graphs.failures), None)
            vars(host).pop("_previous_max_cache_length", None)  # or one long reply would slow every later one
            if next(_captures) % 32 == 0:  # the allocator keeps a dead graph's memory, and never uses it again
                torch.cuda.empty_cache()

    @cached_property
    def chat(self) -> ChatModel | str | None:
        """The model on our decoder, or why one of its architecture cannot be."""
        try:
            return ChatModel(self.model, self.packages) if is_chat_model(self.model) else None
        except hardware.Unavailable as reason:
            return str(reason)

    def _host(self, options: Options) -> Any:
        """The model with its decoder transformed, and its encoder's calls passed on."""
        variant = self.whole.variants[replace(options, aoti=False)]
        if (options, variant) not in self.hosts:
            host = self.hosts[options, variant] = clone(variant)
            if (encoder := self.encoder) and self.encoder_name and (options.aoti or options.steady_graph):
                own = Options(aoti=options.aoti, steady_graph=options.steady_graph)
                part = host.get_submodule(self.encoder_name)
                part.forward = wraps(part.forward)(lambda *args, **kwargs: encoder(own, args, kwargs))
        return self.hosts[options, variant]


def skip(options: Options, reason: str) -> None:
    for switch in options.names:
        tally.skip(switch, reason)


def _static_cache_obstacle(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why `generate` cannot be given a cache whose tensors stay in place."""
    configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config)

    def setting(name: str) -> Any:
        found = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in found if value is not None), None)

    if hardware.device_of(model).type != "cuda":
        return "CUDA graphs need a GPU"
    if not (getattr(model, "_can_compile_fullgraph", False) and hasattr(type(model), "get_compiled_call")):
        return f"{type(model).__name__} does not support a static cache"
    harmless: dict[str, Callable[[Any], bool]] = {
        "num_beams": lambda value: value == 1,
        "use_cache": bool,
        "cache_implementation": lambda value: value == "static",
    }
    names = ("cache", "past_key_values", "assistant_model", "prompt_lookup_num_tokens", "custom_generate")
    for name in (*harmless, *names, "disable_compile", "return_dict_in_generate"):
        value = setting(name)
        if value is not None and not harmless.get(name, lambda value: value is False)(value):
            return f"generate's step is not graphed with this {name}"
    return None
