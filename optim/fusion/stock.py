"""Fusing the residual adds and RMSNorms of a transformers text model, and proving each layer against its original.

Nothing here knows a model's class. It goes by the names that Llama and its descendants give their parts,
and by what those parts do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from optim.aot.compiler import CompiledBlock
from optim.clone import clone
from optim.fusion.residual import AddNorm, Residual, close_stream, open_stream
from optim.fusion.verify import noise, refusing, relative_error, verify
from optim.hardware import Unavailable
from optim.measure import tally

NORMS = ("input_layernorm", "post_attention_layernorm")

NORM_TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
"""The relative error at which a fused norm is refused."""

MISUSES = (AttributeError, TypeError)
"""What a `Residual` raises when it is taken for a tensor."""

Call = tuple[tuple[Any, ...], dict[str, Any], Any]


def is_stack(module: nn.Module) -> bool:
    """Embeddings, layers and a final norm, as in `LlamaModel`."""
    parts = module._modules
    return isinstance(parts.get("layers"), nn.ModuleList) and {"embed_tokens", "norm"} <= parts.keys()


@torch.no_grad()
def fused_stack(name: str, stack: Any) -> nn.Module:
    """A fused clone of `stack`, which errors call `name`."""
    if isinstance(stack.norm, AddNorm) or any(isinstance(layer, CompiledBlock) for layer in stack.layers):
        raise ValueError(f"fuse cannot rewrite this {type(stack).__name__}: apply it once, and before aoti.")
    prefix = f"{name}." if name else ""
    fused = clone(stack)
    with tally.aside():
        for index, layer in enumerate(fused.layers):
            for part in NORMS:
                setattr(layer, part, _fused_norm(f"{prefix}layers.{index}.{part}", getattr(layer, part, None)))
        fused.norm = _fused_norm(f"{prefix}norm", stack.norm)
        if fused.layers:
            fused.layers[0].register_forward_pre_hook(open_stream)
        fused.register_forward_hook(close_stream)
        _prove(prefix, stack, fused)
    return fused


def _fused_norm(name: str, norm: nn.Module | None) -> AddNorm:
    """Which of the two scalings a norm uses is found by trying both."""
    if norm is None:
        raise Unavailable(f"there is no {name}, so the layer is not a pre-norm layer like Llama's")
    weight, eps = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    what = f"{name} ({type(norm).__name__})"
    if not isinstance(weight, Tensor) or weight.ndim != 1 or not isinstance(eps, float):
        raise Unavailable(f"{what} is not an RMSNorm with a weight and an epsilon")
    if weight.dtype not in NORM_TOLERANCE:
        raise Unavailable(f"{what} is {weight.dtype}, which the fused kernel does not compute in")
    # Off centre, which tells a LayerNorm apart. One row is so small that the epsilon matters.
    rows = ((noise(3, len(weight)) + 0.5) * torch.tensor([[1.0], [30.0], [eps**0.5]])).to(weight)
    expected = norm(rows)
    forms = [AddNorm(weight, eps, centred) for centred in (False, True)]
    best = min(forms, key=lambda form: relative_error(form(rows), expected))
    verify(best(rows), expected, NORM_TOLERANCE[weight.dtype], f"{what} is not an RMSNorm that scales by w or 1 + w")
    return best.train(norm.training)


def _prove(prefix: str, stack: Any, fused: Any) -> None:
    """Give each fused layer what its original got in a short pass, so that no error builds up between layers."""
    plain, fused = clone(stack).eval(), clone(fused).eval()
    weight = fused.norm.weight
    given = {"inputs_embeds": noise(1, 3, len(weight)).to(weight), "use_cache": False}
    calls: dict[nn.Module, Call] = {}
    for layer in plain.layers:
        layer.register_forward_hook(lambda layer, *call: calls.__setitem__(layer, call), with_kwargs=True)
    name = prefix.rstrip(".") or type(stack).__name__
    with refusing(f"{name} could not be run on embeddings, to check it"):
        plain(**given)
    for index, (original, layer) in enumerate(zip(plain.layers, fused.layers, strict=True)):
        if original in calls:
            _prove_layer(f"{prefix}layers.{index} ({type(layer).__name__})", layer, calls[original])
    with refusing(f"{name} uses its hidden states between the layers", *MISUSES):
        fused(**given)


def _prove_layer(name: str, layer: nn.Module, call: Call) -> None:
    args, kwargs, expected = call
    with (
        refusing(f"{name} does more with its hidden states than normalise and add", *MISUSES),
        tally.aside() as counted,
    ):
        half = args[0] / 2  # the halves add up exactly
        found = layer(Residual(half, half), *args[1:], **kwargs)
    if not isinstance(found, Residual) or found.delta is None or counted.counts["fusion"] != len(NORMS):
        raise Unavailable(f"{name} is not norm, mixer, add, norm, MLP, add")
    verify(found.total(), expected, problem=f"{name} differs from the original once fused")
