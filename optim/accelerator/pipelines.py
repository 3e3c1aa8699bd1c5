"""A pipeline as its components: diffusers', transformers' and sentence-transformers'. A lone model is one too."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from optim.clone import clone
from optim.options import CHOICES, EXTRAS

P = TypeVar("P")

_BUT = {
    "autoencoder": {
        "aoti": None,
        "steady_graph": "it runs once for a picture, and a graph would hold on to its gigabytes of working memory",
        "": "an autoencoder is mostly convolutions, and any error in it shows in the picture",
    },
    "encoder": {"steady_graph": None, "": "it runs once for a picture, so this would cost more than it saves"},
}


def comes_from(thing: object, package: str) -> bool:
    return any(base.__module__.startswith(f"{package}.") for base in type(thing).__mro__)


def is_autoencoder(model: nn.Module) -> bool:
    return comes_from(model, "diffusers") and hasattr(model, "decode") and "decoder" in model._modules


def components(pipeline: object) -> dict[str, nn.Module]:
    """The models in `pipeline`, by name. A lone model's name is empty."""
    if isinstance(pipeline, nn.Module):
        found: dict[str, nn.Module] = {}
        for name, part in pipeline.named_modules() if comes_from(pipeline, "sentence_transformers") else ():
            if hasattr(part, "can_generate") and name and not name.startswith(tuple(f"{each}." for each in found)):
                found[name] = part
        return found or {"": pipeline}
    if comes_from(pipeline, "diffusers") or comes_from(pipeline, "transformers.pipelines"):  # noqa: SIM102
        if found := {name: part for name, part in vars(pipeline).items() if isinstance(part, nn.Module)}:
            return found
    raise TypeError(
        "Only a torch.nn.Module, or a pipeline of diffusers, transformers or sentence-transformers, can be"
        f" accelerated, and this is a {type(pipeline).__name__}."
    )


def main(pipeline: object) -> nn.Module:
    """The component that does most of the work."""
    parts = components(pipeline)
    return next((part for name, part in parts.items() if not unsuited(pipeline, name)), next(iter(parts.values())))


def unsuited(pipeline: object, name: str) -> dict[str, str]:
    """The switches that a component is not given, with the reasons. A denoiser is given them all."""
    if isinstance(pipeline, nn.Module) or not comes_from(pipeline, "diffusers"):
        return {}
    part = vars(pipeline)[name]
    if comes_from(part, "diffusers") and not is_autoencoder(part):
        return {}
    reasons = _BUT["autoencoder" if is_autoencoder(part) else "encoder"]
    return {switch: why for switch in (*CHOICES, *EXTRAS) if (why := reasons.get(switch, reasons[""]))}


def rebuilt(pipeline: P, change: Callable[[str, nn.Module], nn.Module]) -> P:
    """A copy of `pipeline` with `change(name, component)` in the place of each component."""
    parts: dict[str, Any] = {name: change(name, part) for name, part in components(pipeline).items()}
    if "" in parts:
        return parts[""]
    if isinstance(pipeline, nn.Module):
        return clone(pipeline, lambda name, _: parts.get(name))
    twin = copy.copy(pipeline)
    for name, held in vars(pipeline).items():
        if name.endswith("scheduler"):  # it counts the steps of a call
            parts[name] = copy.deepcopy(held)
    vars(twin).update(parts)
    return twin
