"""What each kernel computes, in plain torch. The CPU runs these, and the tests hold the kernels to them.

They take a row or a chunk at a time, since a CPU's products and vector functions round by the size of their input.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.kernels.batched import MIX, Chunks, Page
from optim.kernels.codec import reference as causal
from optim.layers import rope, sampling


def _at(address: int, dtype: torch.dtype, *shape: int) -> Tensor:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _rows(x: Tensor) -> Iterator[Tensor]:
    """Copies, as even a row's alignment in memory can change the order of a sum."""
    return (row.clone() for row in x.split(1))


def matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    parts: bool = False,
) -> Tensor:
    """`x` [rows, K] through `weight` [N, K], which if it has 8 bits has a `scale` [N]. `gated` adds `swiglu`.

    With `parts`, the result is float32 [rows, any number, N], and is left for its reader to sum.
    """
    if scale is not None:
        if weight.dtype != torch.int8:  # a CPU casts FP8 slowly. Shifted into a float16, it is exactly itself / 256
            weight, scale = (weight.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16), 256 * scale
        weight, bias = weight.float() * scale[:, None], None if bias is None else bias.float()
    y = torch.cat([F.linear(row.to(weight.dtype), weight, bias) for row in _rows(x)])
    return y.float()[:, None] if parts else (swiglu(y) if gated else y).to(x.dtype)


def swiglu(x: Tensor) -> Tensor:
    """The first half of each row gates the second."""
    return torch.cat([F.silu(gate) * up for gate, up in (row.chunk(2, dim=-1) for row in _rows(x))])


def add_norm(parts: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The RMSNorm of `residual` plus `parts`, in the type of `weight`, and that sum itself."""
    total = residual.float() if parts is None else residual + parts.sum(1)
    normed = torch.cat([F.rms_norm(row, row.shape[1:], eps=eps) for row in _rows(total)])
    return (normed * weight).to(weight.dtype), total.to(residual.dtype)


def attend(
    qkv: Tensor,
    caches: Tensor,
    positions: Tensor,
    page: Page,
    layer: int,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
    *,
    packed: bool = True,
) -> Tensor:
    """Q/K norm, RoPE, the cache write and attention, for the parts `qkv` of a `matmul`. Returns [rows, heads * D].

    Each row has the address of a cache, and a position in it. A row at position -1 is padding, and its result is
    undefined. If `packed`, a stream may have several rows, in order, as its prompt has.
    """
    kv_heads, size = page.kv_heads, page.head_dim
    y = cos.new_zeros(len(qkv), qkv.shape[2] - 2 * kv_heads * size)
    for row, (address, position) in enumerate(zip(caches.tolist(), positions.tolist(), strict=True)):
        if position < 0:
            continue
        heads = qkv[row].float().sum(0).view(-1, size)
        query, key, value = heads.split([len(heads) - 2 * kv_heads, kv_heads, kv_heads])
        if norms is not None:
            query, key = (F.rms_norm(x, (size,), w.float(), eps) for x, w in zip((query, key), norms, strict=True))
        query, key = (rope.rotate(x, cos[position], sin[position]) for x in (query, key))
        pages = _at(address, cos.dtype, position // page.positions + 1, *page)[:, layer]
        pages[-1, :, :, position % page.positions] = torch.stack((key, value))
        keys, values = pages.movedim(0, 2).flatten(2, 3)[:, :, : position + 1].float()
        y[row] = ((query.view(kv_heads, -1, size) * size**-0.5 @ keys.mT).softmax(-1) @ values).flatten()
    return y


def noise(key: int, step: int, draw: int, vocabulary: int) -> Tensor:
    """Exponential noise [vocabulary]."""
    golden, first, second = (constant - 2**64 for constant in MIX)
    z = key + ((step << 32) + draw * vocabulary + torch.arange(vocabulary)) * golden
    z = (z ^ (z >> 30 & 2**34 - 1)) * first
    z = (z ^ (z >> 27 & 2**37 - 1)) * second
    return -(((z >> 41 & 2**23 - 1) + 0.5) * 2.0**-23).log()


def sample(logits: Tensor, draws: Tensor, draw: int = 0) -> Tensor:
    """A token [rows] from `logits` [rows, V], by each row's `DRAW` in `draws` [rows, 8].

    `draw` counts the draws within a step. The first is marked as seen.
    """
    tokens, size = [], logits.shape[1]
    for row, fields in zip(_rows(logits), draws, strict=True):
        settings, (key, step, seen, bias, forced) = fields[:2].view(torch.float32), fields[2:7].tolist()
        marks = _at(seen, torch.bool, size) if seen and not draw else torch.zeros(size, dtype=torch.bool)
        scores = sampling.penalise(row, marks, settings) + (_at(bias, torch.float32, size) if bias and not draw else 0)
        token = int(sampling.sample(scores, noise(key, step, draw, size), settings))
        if forced:
            token = int(_at(forced, torch.int64, draw + 1)[draw])
        elif token != sampling.INVALID:
            marks[token] = True
        tokens.append(token)
    return torch.tensor(tokens)


def _spans(x: Tensor, chunks: Chunks, reach: int) -> Iterator[tuple[int, slice, Tensor]]:
    """For each chunk: its first frame, its rows in a signal with no gaps, and its rows of `x` with the gap before them.

    A signal is [rows, channels]. One whose reader reaches back has a gap of that many rows before each chunk, and
    has room for as many chunks as frames.
    """
    rate = len(x) // len(chunks.number) - reach
    firsts = [(frame, length) for frame, length in enumerate(chunks.length.tolist()) if length]
    for number, (frame, length) in enumerate(firsts):
        rows = slice(frame * rate, (frame + length) * rate)
        yield frame, rows, x[rows.start + number * reach : rows.stop + (number + 1) * reach]


def carry(x: Tensor, chunks: Chunks, offset: int, reach: int) -> None:
    """Fill each gap in `x` from its stream's past, and move that past on. It lies `offset` elements into the state."""
    for frame, _, rows in _spans(x, chunks, reach):
        past = _at(int(chunks.state[frame]) + offset * x.element_size(), x.dtype, reach, x.shape[1])
        rows[:reach] = past
        past.copy_(rows[-reach:])


def activate(y: Tensor, activation: str, snake: Tensor | None) -> Tensor:
    """Those of the one-stream `convolve`, or `identity`."""
    if activation == "gelu":
        return F.gelu(y)
    if activation == "swiglu":
        return F.silu(y[:, 0::2]) * y[:, 1::2]
    return y if snake is None else y + (y * snake[0]).sin().square() * snake[1]


def convolve(
    x: Tensor,
    chunks: Chunks,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    reach: int = 0,
    stride: int = 1,
    residual: Tensor | None = None,
    plain: bool = False,
    activation: str | None = None,
    snake: Tensor | None = None,
    gap: int = 0,
    fused: bool = True,
) -> tuple[Tensor, Tensor]:
    """A causal convolution with `weight` [outputs, taps, channels] times `scale`. Each output row is cut into `stride`.

    Returns the float32 result, if `plain`; and, if there is an `activation`, that of the result, in the type of `x`
    and with gaps of `gap` rows. Unless `fused`, a GPU adds and activates in kernels of their own.
    """
    frames, width = len(chunks.number), len(weight) // stride
    y = scale.new_zeros(len(x) - frames * reach, len(weight))
    active = x.new_zeros(len(y) * stride + frames * gap, width >> (activation == "swiglu"))
    for (_, at, rows), (_, _, target) in zip(_spans(x, chunks, reach), _spans(active, chunks, gap), strict=True):
        made = causal.convolve(rows[reach:].float(), rows[:reach].float(), weight.float(), 0 * bias).plain
        y[at] = made = made * scale + bias + (0 if residual is None else residual[at])
        if activation:
            target[gap:] = activate(made, activation, snake).view(len(target) - gap, -1)
    return y.view(-1, width), active


def depthwise_norm(
    x: Tensor, chunks: Chunks, taps: Tensor, bias: Tensor, weight: Tensor, shift: Tensor, eps: float
) -> Tensor:
    """A causal convolution of each channel with its `taps` [taps, channels], and then LayerNorm."""
    y = x.new_zeros(len(x) - len(chunks.number) * (len(taps) - 1), x.shape[1])
    for _, at, rows in _spans(x, chunks, len(taps) - 1):
        y[at] = F.layer_norm((rows.unfold(0, len(taps), 1) * taps.T).sum(2) + bias, x.shape[1:], weight, shift, eps)
    return y


def attend_window(qkv: Tensor, chunks: Chunks, cos: Tensor, sin: Tensor) -> Tensor:
    """The one-stream `attend_window`, for each chunk."""
    y, reach = qkv.new_zeros(len(chunks.number), qkv.shape[1] // 3), len(cos) - 1
    for frame, at, rows in _spans(qkv, chunks, reach):
        wide = rows.to(torch.float32, copy=True)
        y[at] = causal.attend_window(wide[reach:], wide[:reach], chunks.age[frame], cos, sin)
    return y
