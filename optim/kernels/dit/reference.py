"""What each kernel of a diffusion transformer's block computes, in plain torch. These also run on a CPU.

Every kernel sits between two matrix products and sees whole rows. So it can finish the product before it, and
quantise for the one after it, with a scale for each row and no pass of its own over memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.moved import renamed

E4M3_MAX = 448.0
GELU_LINEAR_SHARED_BYTES = 180 * 1024
"""`gelu_linear` is faster than cuBLAS and `activate` only with a tile that needs this much shared memory."""

Rows = tuple[Tensor, ...]
"""A linear's input: `(values,)`, or `(E4M3 values, a scale for each row)`."""


class Product(NamedTuple):
    """A linear's output. After an FP8 product, it is still to be multiplied by `scale` and have `bias` added."""

    raw: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None


def activate(product: Product, gelu: bool = False, quantise: bool = False, ahead: Tensor | None = None) -> Rows:
    """The columns of `ahead` come first in each row, as they are."""
    wide = F.gelu(_finished(product), approximate="tanh") if gelu else _finished(product)
    return _rows(wide if ahead is None else torch.cat((ahead.float(), wide), 1), product.raw.dtype, quantise)


def add(x: Tensor, delta: Product, gate: Tensor | None) -> Tensor:
    """`x + gate * delta`. A modulation such as `gate` is [width], or [n, width] for n equal runs of rows."""
    return (x.float() + _finished(delta) * (1 if gate is None else _spread(gate, x))).to(x.dtype)


def add_norm(
    x: Tensor,
    delta: Product | None,
    gate: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    quantise: bool,
    by_length: bool = False,
) -> tuple[Tensor, Rows]:
    """The residual `x + gate * delta`, and its LayerNorm times `gain` plus `shift`.

    `by_length` scales a row so that its Euclidean length, and not its largest value, is the most that E4M3 holds.
    """
    if delta is not None:
        x = add(x, delta, gate)
    if gain.ndim == 1:
        return x, _rows(
            F.layer_norm(x.float(), gain.shape, gain.float(), shift.float(), eps), x.dtype, quantise, by_length
        )
    normed = F.layer_norm(x.float(), gain.shape[1:], eps=eps)
    return x, _rows(normed * _spread(gain, x) + _spread(shift, x), x.dtype, quantise, by_length)


def gelu_linear(rows: Rows, weight: Tensor, scale: Tensor, bias: Tensor, bounds: Tensor) -> Rows:
    """An FP8 linear and its GELU, quantised, for `rows` that were scaled by length.

    A tile of the product cannot know its row's largest value, so the scale comes from a bound: the input's length times
    that of the longest weight row, plus the largest bias. `bounds` has those two. Being floating point, E4M3 loses
    nothing to a scale that is a few hundred times too large.
    """
    values, row_scale = rows
    wide = F.gelu(values.float() @ weight.float().T * scale * row_scale[:, None] + bias.float(), approximate="tanh")
    out_scale = row_scale * bounds[0] + bounds[1] / E4M3_MAX
    return (wide / out_scale[:, None]).clamp_max(E4M3_MAX).to(torch.float8_e4m3fn), out_scale


def rms_norm(product: Product, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(_finished(product), weight.shape, weight.float(), eps).to(product.raw.dtype)


@renamed(turns="rotary")
def split_heads(
    qkv: Product, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Norm and rotate Q and K, put K and V at the front of the caches, and return Q. All are [heads, tokens, size]."""
    heads, _, size = keys.shape
    q, k, v = _finished(qkv).chunk(3, dim=-1)
    q, k = F.rms_norm(q, q_weight.shape, q_weight.float(), eps), F.rms_norm(k, k_weight.shape, k_weight.float(), eps)
    q, k, v = (part.unflatten(-1, (heads, size)).transpose(0, 1) for part in (q, k, v))
    keys[:, : len(rotary)], values[:, : len(rotary)] = rotate(k, rotary), v
    return rotate(q, rotary).to(keys.dtype).contiguous()


def place_heads(
    product: Product, weight: Tensor | None, eps: float, rotary: Tensor | None, out: Tensor, start: int
) -> None:
    """Write one stream's Q, K or V into `out` [batch, tokens, heads, size], from token `start` on.

    It is RMS-normed over as many values as `weight` has, a head's or a token's. `rotary` covers all of `out`'s tokens.
    """
    wide = _finished(product)
    if weight is not None:
        wide = F.rms_norm(wide.unflatten(1, (-1, *weight.shape)), weight.shape, weight.float(), eps)
    wide = wide.reshape(out.shape[0], -1, *out.shape[2:])
    end = start + wide.shape[1]
    out[:, start:end] = wide if rotary is None else rotate(wide, rotary[start:end, None])


def merge_heads(parts: Tensor, log_sums: Tensor | None, quantise: bool) -> Rows:
    """Join attention over KV splits: [heads, kv_splits, tokens, size], weighed by [heads, kv_splits, tokens]."""
    wide = parts.float() if log_sums is None else parts.float() * log_sums.softmax(1)[..., None]
    return _rows(wide.sum(1).transpose(0, 1).flatten(1), parts.dtype, quantise)


def attend_prompt(q: Tensor, text: Tensor, rows: Tensor) -> Tensor:
    """Attend from `q` [tokens, width] to the keys and values `text` [2, heads, length, size], with no mask.

    Those after the first `rows` [1] are padding and all alike, so one of them stands for the rest.
    """
    _, heads, length, size = text.shape
    slots = torch.arange(length, device=q.device)
    copies = torch.where(slots == rows, length - rows, slots < rows).float()
    scores = q.unflatten(1, (heads, size)).transpose(0, 1).float() @ text[0].float().mT * size**-0.5 + copies.log()
    return (scores.softmax(-1) @ text[1].float()).transpose(0, 1).flatten(1).to(q.dtype)


def rotate_into(out: Tensor, x: Tensor, rotary: Tensor) -> None:
    """Turn every token of `x` [groups, tokens, n] by the one `rotary` [n / 2, 2]. `out` may be a slice of a cache."""
    out.copy_(rotate(x, rotary[None]))


@renamed(turns="rotary")
def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Rotate adjacent pairs of `x` [..., tokens, size] by `rotary` [tokens, size / 2, (cos, sin)], in float32."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if not torch.compiler.is_exporting():  # one kernel, but Inductor cannot fuse complex numbers
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotary)).flatten(-2)
    (a, b), (cos, sin) = pairs.unbind(-1), rotary.unbind(-1)
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def _finished(product: Product) -> Tensor:
    raw, scale, bias = product
    return raw.float() if scale is None or bias is None else raw.float() * scale[:, None] + bias.float()


def _spread(modulation: Tensor, x: Tensor) -> Tensor:
    if modulation.ndim == 1:
        return modulation.float()
    runs = modulation.shape[0]
    return modulation.float()[:, None].expand(runs, x.shape[0] // runs, -1).flatten(0, 1)


def _rows(wide: Tensor, dtype: torch.dtype, quantise: bool, by_length: bool = False) -> Rows:
    if not quantise:
        return (wide.to(dtype),)
    scale = (wide.norm(dim=-1) if by_length else wide.abs().amax(-1)).clamp_min(1e-20) / E4M3_MAX
    return (wide / scale[:, None]).to(torch.float8_e4m3fn), scale
