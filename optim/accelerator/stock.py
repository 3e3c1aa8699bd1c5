"""A model that runs its own `forward` and `generate`, over transformed parts and inside graphs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim import hardware
from optim.accelerator import transforms
from optim.accelerator.calls import NOT_YET, REMEMBERED, GraphedCalls
from optim.accelerator.generate import ChatModel, is_chat_model
from optim.aot.key import CONSTANTS, signature
from optim.aot.store import Store
from optim.clone import clone
from optim.measure import tally
from optim.options import Options

COMPILED_SHAPES, SIGHTINGS = 4, 3
"""A compile takes up to a minute. The first shapes get one at once, and a few more once they have come this often."""

_captures = itertools.count(1)


class Forward:
    """One module's `forward` under any switches."""

    def __init__(self, module: nn.Module, store: Store | None, spared: str | None = None) -> None:
        self.module, self.variants = module, transforms.variants(module, store, spared)
        self.hooked = transforms.hook_obstacle(module)
        self.graphs, self.failures = GraphedCalls(), dict[Options, str]()
        self.sightings, self.compiled = Counter[Any](), set[Any]()

    def __call__(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if options in self.failures:
            skip(options, self.failures[options])
            return self.module.forward(*args, **kwargs)
        leaves = pytree.tree_leaves((args, kwargs))
        variant = self.variants[self._affordable(options, leaves)]
        if options.steady_graph and self.hooked:
            tally.skip("steady_graph", self.hooked)
        try:
            if options.steady_graph and not self.hooked:
                return self.graphs(variant, args, kwargs)
            return variant.forward(*args, **kwargs)
        except Exception as error:
            repeatable = all(isinstance(leaf, (Tensor, *CONSTANTS)) for leaf in leaves)
            if variant is self.module or hardware.out_of_memory(error) or not repeatable:
                raise
            reason = f"the transformed model failed ({tally.summary(error)})"
        result = self.module.forward(*args, **kwargs)  # if the arguments were at fault, this says so
        self.failures[options] = reason
        skip(options, reason)
        return result

    def _affordable(self, options: Options, leaves: list[Any]) -> Options:
        shapes = signature(leaf for leaf in leaves if isinstance(leaf, Tensor)) if options.aoti else None
        if shapes is None or shapes in self.compiled:
            return options
        if len(self.sightings) >= REMEMBERED:
            self.sightings.clear()
        self.sightings[shapes] += 1
        if len(self.compiled) >= COMPILED_SHAPES:
            tally.skip("aoti", f"{COMPILED_SHAPES} sets of shapes are compiled already, so pad to fewer")
        elif self.compiled and self.sightings[shapes] < SIGHTINGS:
            tally.skip("aoti", NOT_YET)
        else:
            self.compiled.add(shapes)
            return options
        return replace(options, aoti=False)


class StockModel:
    """An encoder-decoder is two models. Its encoder sees many rows of one shape, so it gets `aoti` and a graph.
    Its decoder sees one row at a time, so it gets the 8-bit weights, and a graph of its step.
    """

    def __init__(self, model: Any, store: Store | None) -> None:
        self.model, self.store = model, store
        joint = getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "get_encoder")
        encoder = model.get_encoder() if joint else None
        self.encoder_name = next((name for name, part in model.named_modules() if name and part is encoder), None)
        self.encoder = Forward(encoder, store) if encoder is not None and self.encoder_name else None
        self.whole = Forward(model, store, self.encoder_name)
        self.hosts: dict[tuple[Options, nn.Module], Any] = {}
        self.step_failure: str | None = None

    def forward(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.encoder is None:
            return self.whole(options, args, kwargs)
        return self._host(options).forward(*args, **kwargs)

    def generate(self, options: Options, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.chat, ChatModel):
            return self.chat.generate(options, config, args, kwargs)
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
            return ChatModel(self.model, self.store) if is_chat_model(self.model) else None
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
    if not getattr(model, "_can_compile_fullgraph", False):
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
