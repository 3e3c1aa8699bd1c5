"""What each kernel computes, in plain torch. The CPU runs these, and the tests hold the kernels to them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.kernels.decode.add_norm_reference import add_norm
from optim.layers import rope
from optim.layers.decoder import attend_cached, rms_norm
from optim.layers.embeddings import sum_rows
from optim.layers.sampling import apply_penalties, sample

__all__ = [
    "add_norm",
    "apply_penalties",
    "attend",
    "final_norm",
    "lookup",
    "matvec",
    "rotary_prefill",
    "sample",
    "sum_rows",
]


def matvec(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
    columns: Tensor | None = None,
) -> Tensor:
    """RMSNorm, a linear, SwiGLU and a residual add, of which only the linear is compulsory.

    `x` is [rows, K] and `weight` [N, K]. 8-bit weights come with a float32 `scale` [N], and perhaps `columns` [K].
    With `gated`, the first half of the outputs gates the second.
    """
    if norm is not None:
        x = rms_norm(x, norm, eps)
    if scale is None:
        y = F.linear(x, weight, bias)
    else:
        y = _narrow_product(x.float() if columns is None else x * columns.float(), weight) * scale
        y = (y if bias is None else y + bias).to(x.dtype)
    if gated:
        gate, up = y.chunk(2, dim=-1)
        y = F.silu(gate) * up
    return y if residual is None else residual + y


def _narrow_product(x: Tensor, weight: Tensor) -> Tensor:
    if torch.compiler.is_exporting():
        return F.linear(x, weight.float())
    parts = weight.split(max(1, 2**18 // weight.shape[1]))
    if weight.dtype == torch.int8:
        return torch.cat([F.linear(x, part.float()) for part in parts], dim=-1)
    # A CPU casts FP8 one value at a time. Shifted into a float16, an E4M3 value is exactly itself / 256,
    # and that is done in vector registers, on slices that stay in the cache.
    slices = (part.view(torch.int8).to(torch.int16) for part in parts)
    halves = (bits.bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16) for bits in slices)
    return torch.cat([F.linear(x, half.float()) for half in halves], dim=-1) * 256


def attend(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
) -> Tensor:
    """Q/K norm, RoPE, the cache write and attention, for one row `qkv` [1, (heads + 2 kv_heads) * D].

    `cos` and `sin` are whole tables [C, D]. Returns [1, heads * D].
    """
    heads = qkv.view(-1, 1, keys.shape[-1])
    query, key, value = heads.split([len(heads) - 2 * len(keys), len(keys), len(keys)])
    if norms is not None:
        query, key = rms_norm(query, norms[0], eps), rms_norm(key, norms[1], eps)
    cos, sin = cos[position], sin[position]
    keys.index_copy_(1, position, rope.rotate(key, cos, sin))
    values.index_copy_(1, position, value)
    return attend_cached(rope.rotate(query, cos, sin), keys, values, position, None)


def rotary_prefill(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
) -> Tensor:
    """`attend` up to the attention itself, for a stream's first rows `qkv`. Returns their queries [T, heads, D]."""
    rows = len(qkv)
    heads = qkv.view(rows, -1, keys.shape[-1]).transpose(0, 1)
    query, key, values[:, :rows] = heads.split([len(heads) - 2 * len(keys), len(keys), len(keys)])
    if norms is not None:
        query, key = rms_norm(query, norms[0], eps), rms_norm(key, norms[1], eps)
    keys[:, :rows] = rope.rotate(key, cos[:rows], sin[:rows])
    return rope.rotate(query, cos[:rows], sin[:rows]).transpose(0, 1)


def lookup(table: Tensor, token: Tensor) -> Tensor:
    """The row [1, H] of `token` [1]. A negative token counts from the end."""
    return table[token]


def final_norm(x: Tensor, weight: Tensor, eps: float, position: Tensor) -> Tensor:
    """The end of a step: RMSNorm of one row, and `position` moves on."""
    position += 1
    return rms_norm(x, weight, eps)
