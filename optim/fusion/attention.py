"""Attention inside a diffusion transformer's block, and the `fp8_attention` switch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from math import ceil
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optim import hardware, kernels
from optim.clone import M, clone
from optim.kernels.fp8_attention.reference import TILE
from optim.measure import tally

FP8_HEAD_SIZES = (64, 128)
FP8_PROGRAMS, FP8_SPLITS = 1584, 4
"""Four waves on an H100, and the most splits. They are the same on every card, as they decide how sums are rounded."""


def attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """All are [batch, tokens, heads, size]. On Hopper cuDNN is the fastest, and torch does not always choose it."""
    heads = q.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
    hopper = q.is_cuda and q.dtype == torch.bfloat16 and hardware.capability(q.device) == (9, 0)
    if hopper and mask is None and int(q.shape[3]) in FP8_HEAD_SIZES and keys.shape[1] > 1:
        return torch.ops.aten._scaled_dot_product_cudnn_attention(*heads, None, False)[0].transpose(1, 2)
    return F.scaled_dot_product_attention(*heads, attn_mask=mask).transpose(1, 2)


# An operator, because a package cannot hold the kernel's tensor descriptors, but it can call out to this.
@torch.library.custom_op("optim::attend_fp8", mutates_args=())
def attend_fp8(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """From [batch, heads, tokens, size] to [batch, tokens, heads, size]."""
    run, (_, heads, tokens, size) = kernels.for_tensor(q, "fp8_attention"), q.shape
    splits = min(ceil(FP8_PROGRAMS / (heads * ceil(tokens / 64))), FP8_SPLITS, ceil(keys.shape[2] / TILE))
    parts = (run.attend(*(part.contiguous() for part in each), splits) for each in zip(q, keys, values, strict=True))
    rows = [kernels.for_tensor(q, "dit").merge_heads(*part, False)[0].view(1, tokens, heads, size) for part in parts]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


@attend_fp8.register_fake
def _(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return q.new_empty(q.transpose(1, 2).shape)


class _InFP8(TorchFunctionMode):
    """Takes over the first attention in a block, which is its self-attention. A later one is over a short prompt."""

    def __init__(self) -> None:
        self.first = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, cudnn = kwargs or {}, function is torch.ops.aten._scaled_dot_product_cudnn_attention
        if not (self.first and (cudnn or function is F.scaled_dot_product_attention)):
            return function(*args, **kwargs)
        self.first = False
        given = {**dict(zip(("query", "key", "value", *range(len(args))), args, strict=False)), **kwargs}
        q, keys, values = (given.pop(name) for name in ("query", "key", "value"))
        if any(isinstance(value, Tensor) or value for value in given.values()):
            tally.skip("fp8_attention", "the attention has a mask, dropout or a scale of its own")
        elif q.ndim != 4 or int(q.shape[3]) not in FP8_HEAD_SIZES or q.shape[1::2] != values.shape[1::2]:
            tally.skip("fp8_attention", "the kernel takes heads of 64 or 128 values, as many for keys as for queries")
        else:
            tally.count("fp8_attention")
            attended = attend_fp8(q, keys, values).transpose(1, 2)
            return (attended,) if cudnn else attended
        return function(*args, **kwargs)


def attend_in_fp8(model: M, blocks: Collection[str]) -> M:
    """A clone whose `blocks` have their self-attention in FP8. Apply it after `fuse` and before `aoti`."""
    if reason := hardware.fp8_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)

    def replace(name: str, block: nn.Module) -> None:
        if name in blocks:
            if not isinstance(block.forward, MethodType):
                raise hardware.Unavailable(f"{name} has a forward of its own")
            block.forward = partial(_forward, block, block.forward.__func__)

    return clone(model, replace)


def _forward(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _InFP8():
        return forward(block, *args, **kwargs)
