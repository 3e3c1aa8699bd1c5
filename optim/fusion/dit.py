"""Fusing a diffusers transformer: which blocks fit, and the proof of each against its original."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim.clone import clone
from optim.fusion import dit_blocks
from optim.fusion.verify import TOLERANCE, noise, refusing
from optim.hardware import Unavailable
from optim.measure import tally
from optim.quantisation.w8a8 import W8A8Linear

FP8_TOLERANCE = 0.1
"""For what a block adds to its input, where both forms round their activations to FP8, and at different points."""
BATCH, PICTURE, TEXT = 2, 12, 6
"""The sizes of the input that a block is checked on."""


def _flux_arguments(block: Any, random: Callable[..., Tensor], turns: Tensor) -> tuple[Any, ...]:
    rotary = tuple(part.repeat_interleave(2, -1) for part in (turns.real, turns.imag))
    return random(PICTURE), random(TEXT), random(), rotary


def _qwen_arguments(block: Any, random: Callable[..., Tensor], turns: Tensor) -> tuple[Any, ...]:
    return random(PICTURE), random(TEXT), None, random(), (turns[TEXT:], turns[:TEXT])


def _wan_arguments(block: Any, random: Callable[..., Tensor], turns: Tensor) -> tuple[Any, ...]:
    rotary = tuple(part[None, TEXT:, None].repeat_interleave(2, -1) for part in (turns.real, turns.imag))
    return random(PICTURE), random(TEXT if block.attn2.add_k_proj is None else 512 + TEXT), random(6) / 2, rotary


class _Family(NamedTuple):
    forward: Callable[..., Any]
    processor: str
    arguments: Callable[..., tuple[Any, ...]]


FAMILIES = {
    "FluxTransformerBlock": _Family(dit_blocks.flux_double, "FluxAttnProcessor", _flux_arguments),
    "FluxSingleTransformerBlock": _Family(dit_blocks.flux_single, "FluxAttnProcessor", _flux_arguments),
    "QwenImageTransformerBlock": _Family(dit_blocks.qwen_image, "QwenDoubleStreamAttnProcessor2_0", _qwen_arguments),
    "WanTransformerBlock": _Family(dit_blocks.wan, "WanAttnProcessor", _wan_arguments),
}


def is_block(module: nn.Module) -> bool:
    return type(module).__name__ in FAMILIES and type(module).__module__.startswith("diffusers.")


@torch.no_grad()
def fused_block(name: str, block: Any) -> nn.Module:
    """A clone of `block` with a fused `forward`. Errors call it `name`."""
    family, what = FAMILIES[type(block).__name__], f"{name} ({type(block).__name__})"
    attention = block.attn1 if hasattr(block, "attn1") else block.attn
    like = attention.norm_q.weight
    if reason := _obstacle(block, family, like.dtype):
        raise Unavailable(f"{what} {reason}")
    fused = clone(block)
    fused.forward = MethodType(family.forward, fused)
    with refusing(f"{what} could not be checked"), tally.aside():
        width = attention.inner_dim
        angles = 3 * noise(TEXT + PICTURE, width // attention.heads // 2).to(like.device)
        turns = torch.polar(torch.ones_like(angles), angles)
        given = family.arguments(block, lambda *tokens: noise(BATCH, *tokens, width).to(like), turns)
        expected, found = (_joined(form.forward(*given)) for form in (block, fused))
    added = expected - _joined(given[0] if family.forward is dit_blocks.wan else given[1::-1])
    quantised = any(isinstance(part, W8A8Linear) for part in block.modules())
    allowed = (FP8_TOLERANCE if quantised else TOLERANCE[like.dtype]) * added.norm()
    if not (error := (found - expected).norm()) <= allowed + torch.finfo(like.dtype).eps * expected.norm():
        raise Unavailable(f"{what} differs from the original once fused (relative error {error / added.norm():.2g})")
    return fused


def _obstacle(block: nn.Module, family: _Family, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.bfloat16, torch.float32):
        return f"is {dtype}, and the fused kernels take bfloat16 or float32"
    if getattr(block, "zero_cond_t", False):
        return "has two timesteps for each sample"
    if isinstance(getattr(block, "norm2", None), nn.Identity):
        return "has no norm before its cross-attention"
    for name, part in block.named_modules():
        if "forward" in vars(part) or (name and (part._forward_hooks or part._forward_pre_hooks)):
            return f"has a hook or a forward of its own{name and f' at {name}'}"
        if isinstance(part, nn.Dropout) and part.training and part.p and "lora" not in name:
            return "has dropout on, so call eval()"
        if (processor := vars(part).get("processor", part._modules.get("processor"))) is None:
            continue
        if type(processor).__name__ != family.processor or not type(processor).__module__.startswith("diffusers."):
            return f"has another attention processor, {type(processor).__name__}"
        if processor._attention_backend not in (None, "native") or processor._parallel_config is not None:
            return "has an attention backend of its own"
    return None


def _joined(streams: Any) -> Tensor:
    return torch.cat(pytree.tree_leaves(streams), 1).float()
