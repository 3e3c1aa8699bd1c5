"""What each kernel computes, in plain torch. The CPU runs these, and the tests hold the kernels to them.

They take a row, a page or a chunk at a time, since a CPU's products and vector functions round by their input's size.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.kernels.batched import MIX, PAGE, Chunks, Page, Reads, ScaledRows
from optim.kernels.codec import reference as causal
from optim.layers import rope, sampling


def _at(address: int, dtype: torch.dtype, *shape: int) -> Tensor:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _rows(x: Tensor) -> Iterator[Tensor]:
    """Copies, as even a row's alignment in memory can change the order of a sum."""
    return (row.clone() for row in x.split(1))


def _tiles(tiles: Tensor) -> Iterator[tuple[int, int, slice, slice]]:
    """For each: its table, its page's index there, its rows, and their slots in that page."""
    for table, position, row, count in tiles.tolist():
        if count:
            index, slot = divmod(position, PAGE)
            yield table, index, slice(row, row + count), slice(slot, slot + count)


def matmul(
    x: Tensor | ScaledRows,
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    parts: bool = False,
    foldable: bool = False,
    tiles: Tensor | None = None,
) -> Tensor:
    """`x` [rows, K] through `weight` [N, K], which if it has 8 bits has a `scale` [N]. `gated` adds `swiglu`.

    With `parts`, the result is [rows, any number, N], and is left for its reader to sum. That number may depend on the
    number of rows only if they are `foldable`, which those for `add_norm` alone are. A CPU takes the rows of `tiles`,
    as `Reads` has them, a page at a time, each in the place that its position gives it.
    """
    x, dtype = (x.values.float() * x.scale[:, None], x.dtype) if isinstance(x, ScaledRows) else (x, x.dtype)
    if scale is not None:
        if weight.dtype != torch.int8:  # a CPU casts FP8 slowly. Shifted into a float16, it is exactly itself / 256
            weight, scale = (weight.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16), 256 * scale
        weight, bias = weight.float() * scale[:, None], None if bias is None else bias.float()
    x, y, alone = x.to(weight.dtype), weight.new_empty(len(x), len(weight)), set(range(len(x)))
    for _, _, rows, slots in () if tiles is None else _tiles(tiles):
        y[rows] = F.linear(F.pad(x[rows], (0, 0, slots.start, PAGE - slots.stop)).clone(), weight, bias)[slots]
        alone -= set(range(rows.start, rows.stop))
    for row in alone:
        y[row] = F.linear(x[row : row + 1].clone(), weight, bias)
    return y.float()[:, None] if parts else (swiglu(y) if gated else y).to(dtype)


def quantise(x: Tensor) -> ScaledRows:
    scale = x.abs().amax(1).float().clamp_min(1e-20) / torch.finfo(torch.float8_e4m3fn).max
    return ScaledRows((x / scale[:, None]).to(torch.float8_e4m3fn), scale, x.dtype)


def swiglu(x: Tensor) -> Tensor:
    """The first half of each row gates the second."""
    return torch.cat([F.silu(gate) * up for gate, up in (row.chunk(2, dim=-1) for row in _rows(x))])


def add_norm(
    parts: Tensor | None, residual: Tensor, weight: Tensor, eps: float, *, quantised: bool = False
) -> tuple[Tensor | ScaledRows, Tensor]:
    """The RMSNorm of `residual` plus `parts`, in the type of `weight`, and that sum itself."""
    total = residual.float() if parts is None else residual + parts.sum(1)
    normed = torch.cat([F.rms_norm(row, row.shape[1:], eps=eps) for row in _rows(total)])
    y = normed * weight
    return quantise(y)._replace(dtype=weight.dtype) if quantised else y.to(weight.dtype), total.to(residual.dtype)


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
    y = cos.new_zeros(len(qkv), qkv.shape[2] - 2 * page.kv_heads * page.head_dim)
    for row, (address, position) in enumerate(zip(caches.tolist(), positions.tolist(), strict=True)):
        if position >= 0:
            query, new = _rotary(qkv[row : row + 1], page, cos[position], sin[position], norms, eps)
            pages = _at(address, cos.dtype, position // page.positions + 1, *page)[:, layer]
            pages[-1, :, :, position % page.positions] = new[:, :, 0]
            y[row] = _attend_row(query, pages.movedim(0, 2).flatten(2, 3)[:, :, : position + 1])
    return y


def attend_pages(
    qkv: Tensor,
    reads: Reads,
    page: Page,
    layer: int,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
) -> Tensor:
    """`attend`, for caches that are tables of pages. A tile may read what another tile of the same call writes."""
    y = cos.new_zeros(len(qkv), qkv.shape[2] - 2 * page.kv_heads * page.head_dim)

    @cache
    def held(address: int) -> Tensor:
        return _at(address, cos.dtype, *page)[layer]

    def pages_to(table: int, index: int) -> list[Tensor]:
        return [held(address) for address in _at(table, torch.int64, index + 1).tolist()]

    for table, position, row, _, way, ways in reads.shares.tolist():
        if ways and not way:
            query, new = _rotary(qkv[row : row + 1], page, cos[position], sin[position], norms, eps)
            pages = pages_to(table, position // PAGE)
            pages[-1][:, :, position % PAGE] = new[:, :, 0]
            y[row] = _attend_row(query, torch.cat(pages, 2)[:, :, : position + 1])
    queries = []
    for table, index, rows, slots in _tiles(reads.tiles):
        at = (index * PAGE + torch.arange(PAGE)).clamp_max(len(cos) - 1)
        padded = F.pad(qkv[rows], (0, 0, 0, 0, slots.start, PAGE - slots.stop))
        query, new = _rotary(padded, page, cos[at], sin[at], norms, eps)
        pages_to(table, index)[-1][:, :, slots] = new[:, :, slots]
        queries.append(query)
    for (table, index, rows, slots), query in zip(_tiles(reads.tiles), queries, strict=True):
        both = torch.cat(pages_to(table, index), 2).float()
        both[:, :, index * PAGE + slots.stop :] = 0
        later = torch.full((PAGE, (index + 1) * PAGE), -torch.inf).triu_(index * PAGE + 1)
        mixed = F.scaled_dot_product_attention(query[None], both[:1], both[1:], later, enable_gqa=True)
        y[rows] = mixed[0, :, slots].transpose(0, 1).flatten(1)
    return y


def _rotary(
    qkv: Tensor, page: Page, cos: Tensor, sin: Tensor, norms: tuple[Tensor, Tensor] | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The queries [heads, rows, D], and the keys and values [2, kv_heads, rows, D]."""
    heads = qkv.float().sum(1).view(len(qkv), -1, page.head_dim).transpose(0, 1)
    query, key, value = heads.split([len(heads) - 2 * page.kv_heads, page.kv_heads, page.kv_heads])
    if norms is not None:
        query, key = (F.rms_norm(x, x.shape[2:], w.float(), eps) for x, w in zip((query, key), norms, strict=True))
    return rope.rotate(query, cos, sin), torch.stack((rope.rotate(key, cos, sin), value))


def _attend_row(query: Tensor, held: Tensor) -> Tensor:
    (keys, values), size = held.float(), query.shape[2]
    return ((query.reshape(len(keys), -1, size) * size**-0.5 @ keys.mT).softmax(-1) @ values).flatten()


def noise(key: int, step: int, draw: int, vocabulary: int) -> Tensor:
    """Exponential noise [vocabulary]."""
    golden, first, second = (constant - 2**64 for constant in MIX)
    z = key + ((step << 32) + draw * vocabulary + torch.arange(vocabulary)) * golden
    z = (z ^ (z >> 30 & 2**34 - 1)) * first
    z = (z ^ (z >> 27 & 2**37 - 1)) * second
    return -(((z >> 41 & 2**23 - 1) + 0.5) * 2.0**-23).log()


def sample(logits: Tensor, draws: Tensor, draw: int = 0) -> Tensor:
    """A token [rows] from `logits` [rows, V], by each row's `DRAW` in `draws` [rows, 12].

    `draw` counts the draws within a step. The first is marked as seen, and counted.
    """
    tokens, size = [], logits.shape[1]
    for row, fields in zip(_rows(logits), draws, strict=True):
        settings, (key, step, seen, bias, forced) = fields[:2].view(torch.float32), fields[2:7].tolist()
        marks = _at(seen, torch.bool, size) if seen and not draw else torch.zeros(size, dtype=torch.bool)
        scores = sampling.penalise(row, marks, settings) + (_at(bias, torch.float32, size) if bias and not draw else 0)
        (counts, allowed), (presence, frequency, min_p, _) = fields[8:10].tolist(), fields[10:].view(torch.float32)
        times = _at(counts, torch.int32, size) if counts and not draw else None
        if times is not None:
            scores -= torch.where(times > 0, presence + frequency * times, 0)
        if allowed and not draw:
            bits = _at(allowed, torch.int32, -(-size // 32), 1) >> torch.arange(32) & 1
            scores[0, bits.flatten()[:size] == 0] = -torch.inf
        drawn = noise(key, step, draw, size)
        if min_p > 0:
            drawn[scores[0] < scores.max() + settings[0] * min_p.log()] = torch.inf
        token = int(sampling.sample(scores, drawn, settings))
        if forced:
            token = int(_at(forced, torch.int64, draw + 1)[draw])
        elif token != sampling.INVALID:
            marks[token] = True
            if times is not None:
                times[token] += 1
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
