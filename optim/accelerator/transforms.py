"""Where `fp8`, `int8`, `fusion` and `aoti` go in a model that we know nothing about."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from optim.aot.compiler import aoti
from optim.aot.store import Store
from optim.fusion import fuse
from optim.fusion.verify import refusing
from optim.hardware import Unavailable
from optim.quantisation.base import is_inside_block
from optim.quantisation.w8a8 import w8a8
from optim.quantisation.weight_only import fp8, int8
from optim.variants import Variants

Transform = Callable[[nn.Module], nn.Module]


def variants(model: nn.Module, store: Store | None, spared: str | None = None, **own: Transform) -> Variants[nn.Module]:
    """The forms of `model`, where a failure to make one is a reason. No linear under `spared` is converted."""

    def where(name: str, linear: nn.Linear) -> bool:
        return is_inside_block(name) and not (spared and name.startswith(f"{spared}."))

    def tiles(name: str, linear: nn.Linear) -> bool:
        return where(name, linear) and linear.in_features % 16 == linear.out_features % 16 == 0

    # A diffusion model takes thousands of rows at once, where only an FP8 product gains anything.
    diffuses = any(base.__module__.startswith("diffusers.") for base in type(model).__mro__)
    transforms: dict[str, Transform] = {
        "fp8": partial(w8a8, where=tiles) if diffuses else partial(_linears, fp8, where),
        "int8": partial(_linears, int8, where),
        "fusion": fuse,
        "aoti": partial(_compiled, store),
        **own,
    }
    return Variants(model, store, **{name: partial(_tolerant, name, each) for name, each in transforms.items()})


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


def _linears(convert: Callable[..., nn.Module], where: Callable[..., bool], model: nn.Module) -> nn.Module:
    try:
        return convert(model, where)
    except ValueError as error:
        raise Unavailable(f"{type(model).__name__} has no linears inside repeated blocks") from error


def _compiled(store: Store | None, model: nn.Module) -> nn.Module:
    if reason := hook_obstacle(model):
        raise Unavailable(reason)
    if not (names := repeated_blocks(model)):
        raise Unavailable(f"{type(model).__name__} has no repeated blocks")
    return aoti(model, names, store)


def _tolerant(name: str, transform: Transform, model: nn.Module) -> nn.Module:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise Unavailable("some weights are offloaded")
    if any(isinstance(part, torch.jit.ScriptModule) or "_orig_mod" in part._modules for part in model.modules()):
        raise Unavailable("the model is scripted or compiled already, so its parts cannot be changed")
    # What is built here outlives the call, so it must not be an inference tensor.
    with torch.inference_mode(False), torch.no_grad(), refusing(f"{name} does not fit {type(model).__name__}"):
        try:
            return transform(model)
        except ValueError as error:
            raise Unavailable(str(error).rstrip(".")) from error
