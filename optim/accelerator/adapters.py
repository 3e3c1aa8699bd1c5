"""PEFT's adapters, which diffusers and transformers use for LoRAs.

The user's own layers stay as they are, to be loaded, weighted and switched. A fast form gets plain linears with the
active LoRAs added in. So it has the same shapes, packages and speed whatever is loaded.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from optim.quantisation.base import as_linear


def is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names") and "base_layer" in module._modules


def layers(model: nn.Module) -> Iterator[Any]:
    return filter(is_adapter, model.modules())


def folded(layer: Any, scale: float = 1.0) -> nn.Linear | None:
    """The linear that does what `layer` does now, if there is one. `scale` multiplies each active LoRA's own."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    hooked = any(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) for part in layer.modules())
    if hooked or not isinstance(base := layer.base_layer, nn.Module):
        return None
    if not (active := _active(layer)):
        return base if isinstance(base, nn.Linear) else as_linear(base)
    dropouts = (layer.lora_dropout[name] for name in active)
    if any(name in layer.lora_variant for name in active) or any(d.training and getattr(d, "p", 0) for d in dropouts):
        return None
    if (plain := as_linear(base)) is None or type(plain.weight) is not nn.Parameter:
        return None
    weight, bias = plain.weight.detach().to(torch.float32, copy=True), plain.bias
    for name in active:
        up, down, gain = layer.lora_B[name], layer.lora_A[name], layer.scaling[name] * scale
        weight.addmm_(up.weight.detach().to(weight), down.weight.detach().to(weight), alpha=gain)
        if up.bias is not None:
            bias = (up.bias * gain + (0 if bias is None else bias)).to(plain.weight)
    linear = nn.Linear(plain.in_features, plain.out_features, device="meta").train(base.training)
    linear.weight = nn.Parameter(weight.to(plain.weight.dtype).contiguous(), False)
    linear.bias = None if bias is None else nn.Parameter(bias.detach(), False)
    return linear


def call_scale(kwargs: dict[str, Any]) -> float:
    """diffusers' weight for the LoRAs in one call, as in `joint_attention_kwargs={"scale": 0.5}`."""
    given = (value for name, value in kwargs.items() if name.endswith("attention_kwargs") and isinstance(value, dict))
    return next(given, {}).get("scale", 1.0)


def settle(model: nn.Module) -> None:
    """Unmerge what is disabled. PEFT leaves that to the next `forward`, and these layers' own does not run."""
    for layer in layers(model):
        if layer.disable_adapters and layer.merged:
            unshare(layer)
            layer.unmerge()


def unshare(model: nn.Module) -> None:
    """Give each adapted layer weights of its own, so that merging and unmerging spare the original's."""
    for layer in layers(model):
        table = layer.get_base_layer()._parameters
        table.update(copy.deepcopy(dict(table)))


def summary(model: nn.Module) -> Any:
    """Which adapters are on and how strongly, going by the first layer that has any."""
    layer = next(layers(model), None) if "peft_config" in vars(model) or hasattr(model, "peft_type") else None
    if layer is None:
        return None
    return _active(layer), dict(getattr(layer, "scaling", {})), list(layer.merged_adapters)


def _active(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in getattr(layer, "lora_A", (name,))]
