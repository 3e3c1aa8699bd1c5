"""What `add_norm` computes, in plain torch. The CPU runs this, and the tests hold the kernel to it."""

from __future__ import annotations

import torch
from torch import Tensor


def add_norm(
    delta: Tensor | None, residual: Tensor, weight: Tensor, eps: float, *, centred: bool
) -> tuple[Tensor, Tensor]:
    """RMSNorm of `residual + delta` over the last dimension, and that sum.

    Llama and Qwen3 round to the activation type and then scale by `weight`. A `centred` norm, as in Qwen3.5,
    scales by `1 + weight` in float32 and rounds last.
    """
    total = residual if delta is None else residual + delta
    wide = total.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (unit * (1 + weight.float())).to(total.dtype) if centred else weight * unit.to(total.dtype), total
