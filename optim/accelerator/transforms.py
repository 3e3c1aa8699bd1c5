"""Where `fp8`, `int8`, `fusion` and `aoti` go in a model that we know nothing about."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from optim import hardware
from optim.accelerator import adapters
from optim.accelerator.pipelines import comes_from, is_autoencoder
from optim.aot.compiler import aoti
from optim.aot.store import Store
from optim.cache import Cache
from optim.clone import clone
from optim.fusion import fuse
from optim.fusion.attention import attend_in_fp8
from optim.fusion.verify import refusing
from optim.hardware import Unavailable
from optim.quantisation.base import QuantisedLinear, as_linear, is_inside_block
from optim.quantisation.w8a8 import W8A8Linear
from optim.quantisation.weight_only import FP8Linear, Int8Linear, column_scales
from optim.variants import Variants

Transform = Callable[[nn.Module], nn.Module]


@dataclass
class Packages:
    """Where they are kept, and those that are loaded, which outlast any change to the model."""

    store: Store | None
    loaded: Cache[Any, Any] = field(default_factory=Cache)


def variants(model: nn.Module, packages: Packages, scale: float = 1.0, **own: Transform) -> Variants[nn.Module]:
    """The forms of `model`, where a failure to make one is a reason. `scale` multiplies the weights of its LoRAs."""
    transforms: dict[str, Transform] = {
        "fp8": lambda model: _quantise(clone(model), "fp8", scale),
        "int8": lambda model: _quantise(clone(model), "int8", scale),
        "fusion": _fused,
        "fp8_attention": _attending_in_fp8,
        "aoti": partial(_compiled, packages, scale),
        **own,
    }
    tolerant = {name: partial(_tolerant, name, each) for name, each in transforms.items()}
    return Variants(model, packages.store, **tolerant).in_order(transforms)


def quantise_in_place(model: nn.Module, switch: str) -> None:
    """Its adapters stay apart, so that they can still be changed. If this cannot be done, each call will say why."""
    with suppress(Unavailable):
        _tolerant(switch, lambda model: _quantise(model, switch, None), model)


def encoder_name(model: Any) -> str | None:
    """Where the encoder of an encoder-decoder lies."""
    joint = getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "get_encoder")
    encoder = model.get_encoder() if joint else None
    return next((name for name, part in model.named_modules() if name and part is encoder), None)


def repeated_blocks(model: nn.Module) -> set[str]:
    """The classes that the model lists, or else the members of its lists that are alike and have several matrices."""
    listed = {name for module in model.modules() for name in getattr(module, "_repeated_blocks", None) or ()}
    if found := {name for name, module in model.named_modules() if name and type(module).__name__ in listed}:
        return found
    for name, parent in model.named_modules():
        if isinstance(parent, nn.ModuleList | nn.Sequential):
            members = {f"{name}.{key}".lstrip("."): _build(member) for key, member in parent.named_children()}
            alike = Counter(members.values())
            found |= {key for key, build in members.items() if alike[build] > 1 and len(build[1]) > 1}
    return found


def hook_obstacle(model: nn.Module) -> str | None:
    """Packages, graphs and our own decoder would all pass over a hook. transformers' own are idle until asked."""
    for name, module in model.named_modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values()) if name else ()
        if any(getattr(hook, "__module__", "").partition(".")[0] not in ("transformers", "optim") for hook in hooks):
            return f"{name} has a hook, which would not run"
        if "_hf_hook" in vars(module) or getattr(vars(module).get("_diffusers_hook"), "hooks", None):
            return f"{name or 'the model'} is offloaded or hooked, which needs Python on every call"
    return None


def _build(block: nn.Module) -> tuple[type, tuple[torch.Size, ...]]:
    return type(block), tuple(tensor.shape for tensor in (*block.parameters(), *block.buffers()) if tensor.ndim > 1)


def _quantise(model: nn.Module, switch: str, scale: float | None) -> nn.Module:
    """Convert the linears of `model` itself, one at a time. With a `scale`, each takes in its LoRAs first."""
    if is_autoencoder(model):
        raise Unavailable("an autoencoder is mostly convolutions, and any error in it shows in the picture")
    # A diffusion model takes thousands of rows at once, where only an FP8 product gains anything.
    activations, spared = switch == "fp8" and comes_from(model, "diffusers"), encoder_name(model)
    for name, parent, key in _slots(model):
        if not is_inside_block(name) or (spared and name.startswith(f"{spared}.")):
            continue
        part: Any = parent._modules[key]
        if adapters.is_adapter(part):
            folded = None if scale is None else adapters.folded(part, scale)
            parent, key, part = (part, "base_layer", part.base_layer) if folded is None else (parent, key, folded)
        linear = as_linear(part)
        if linear is not None and not (activations and (linear.in_features % 16 or linear.out_features % 16)):
            if reason := (hardware.fp8_obstacle if switch == "fp8" else hardware.kernel_obstacle)(linear.weight.device):
                raise Unavailable(reason)
            part = _converted(linear, switch, activations).stand_in_for(part)
        parent._modules[key] = part
    formats = {part.switch for part in model.modules() if isinstance(part, QuantisedLinear)}
    if switch not in formats:
        kind = type(model).__name__
        raise Unavailable(
            f"{kind} is {formats.pop()} already" if formats else f"{kind} has no linears inside repeated blocks"
        )
    return model


def _converted(linear: nn.Linear, switch: str, activations: bool) -> QuantisedLinear:
    if switch == "int8":
        return Int8Linear(linear, None, column_scales(linear, None))
    return W8A8Linear(linear) if activations else FP8Linear(linear)


def _slots(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """The name of each part, its parent and its key there. An adapter is one part."""
    for key in list(module._modules):
        if (part := module._modules[key]) is not None and not adapters.is_adapter(part):
            yield from _slots(part, f"{prefix}{key}.")
        if part is not None:
            yield prefix + key, module, key


def _fused(model: nn.Module) -> nn.Module:
    try:
        return fuse(model)
    except ValueError as error:
        if "found no" not in str(error):
            raise
        kinds = "Llama-like layers, and no FLUX, Qwen-Image or Wan blocks"
        raise Unavailable(f"{type(model).__name__} has no {kinds}") from error


def _attending_in_fp8(model: nn.Module) -> nn.Module:
    if not comes_from(model, "diffusers") or is_autoencoder(model):
        raise Unavailable("it is for the blocks of a diffusion model")
    return attend_in_fp8(model, repeated_blocks(model))


def _compiled(packages: Packages, scale: float, model: nn.Module) -> nn.Module:
    if reason := hook_obstacle(model):
        raise Unavailable(reason)
    names = {"encoder", "decoder"} & model._modules.keys() if is_autoencoder(model) else repeated_blocks(model)
    if not names:
        raise Unavailable(f"{type(model).__name__} has no repeated blocks")
    if any("feat_cache" in inspect.signature(model.get_submodule(name).forward).parameters for name in names):
        raise Unavailable(f"{type(model).__name__} keeps a cache in Python lists, which a package cannot do")
    model, inside = clone(model), tuple(f"{name}." for name in names)
    for name, parent, key in _slots(model):
        if name.startswith(inside) and adapters.is_adapter(part := model.get_submodule(name)):
            if (folded := adapters.folded(part, scale)) is None:
                raise Unavailable(
                    f"the adapter at {name} is not a plain LoRA over full weights, so it cannot be added in"
                )
            parent._modules[key] = folded
    return aoti(model, names, packages.store, dynamic=True, loaded=packages.loaded)


def _tolerant(name: str, transform: Transform, model: nn.Module) -> nn.Module:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise Unavailable("some weights are offloaded")
    if any(isinstance(part, torch.jit.ScriptModule) or "_orig_mod" in part._modules for part in model.modules()):
        raise Unavailable("the model is scripted or compiled already, so its parts cannot be changed")
    if any(getattr(vars(part).get("_diffusers_hook"), "hooks", None) for part in model.modules()):
        raise Unavailable("diffusers has hooked the model, to offload or to cache, and its hooks call the original")
    # What is built here outlives the call, so it must not be an inference tensor.
    with torch.inference_mode(False), torch.no_grad(), refusing(f"{name} does not fit {type(model).__name__}"):
        try:
            return transform(model)
        except ValueError as error:
            raise Unavailable(str(error).rstrip(".")) from error
