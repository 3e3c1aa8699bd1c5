"""What each kernel in `gpu` computes, in plain torch. The CPU runs these, and the tests hold the kernels to them.

A signal is float32 [time, channels]. Its `past` is the rows just before it, as many as the operation reaches back.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.layers import rope


class Convolved(NamedTuple):
    plain: Tensor
    active: Tensor
    """After the activation. Without one, it is `plain` again."""


def convolve(
    x: Tensor,
    past: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    eps: float | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    snake: Tensor | None = None,
) -> Convolved:
    """A causal convolution with `weight` [outputs, taps, channels], whose taps are spread evenly over `past`.

    With `eps`, each row of `x` is first divided by its RMS, which takes a single tap. The activations are `gelu`;
    `swiglu`, in which each even output gates the next; and `snake`, with frequencies and gains `snake` [2, outputs].
    """
    if eps is not None:
        x = F.rms_norm(x, x.shape[1:], eps=eps)
    taps = weight.shape[1]
    windows = torch.cat((past, x)).unfold(0, len(past) + 1, 1)[..., :: max(1, len(past) // max(1, taps - 1))]
    y = F.linear(windows.mT.flatten(1), weight.flatten(1), bias)
    if residual is not None:
        y += residual
    if activation == "gelu":
        return Convolved(y, F.gelu(y))
    if activation == "swiglu":
        return Convolved(y, F.silu(y[:, 0::2]) * y[:, 1::2])
    return Convolved(y, y if snake is None else y + (y * snake[0]).sin().square() * snake[1])


def attend_window(qkv: Tensor, past: Tensor, frame: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each row of `qkv` [time, 3 * heads * D] attends to itself and the `len(past)` rows before it.

    `frame` [1] counts the rows before `qkv`, and no more of `past` are seen. Keys are held without RoPE, which depends
    on distance alone: `cos` and `sin` [len(past) + 1, D] turn each by its offset from the query, the oldest first.
    """
    window, size = cos.shape
    query = qkv.view(len(qkv), 3, -1, size, 1)[:, 0]
    _, keys, values = torch.cat((past, qkv)).view(-1, 3, *query.shape[1:3]).unfold(0, window, 1).mT.unbind(1)
    offsets = torch.arange(len(qkv), device=qkv.device)[:, None] + torch.arange(1 - window, 1, device=qkv.device)
    mask = (frame + offsets >= 0)[:, None, None]
    return F.scaled_dot_product_attention(query.mT, rope.rotate(keys, cos, sin), values, mask).flatten(1)
