"""Everything between a layer's QKV and output projections, for one row.

Each query head's keys are dealt out to SPLITS programs, a tile at a time, and a second kernel merges their results.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, wait_for_producer

TILE, MAX_SPLITS = 64, 16


@triton.jit
def load_halves(Head, channels, D: tl.constexpr):
    # A head's channels, and for each the channel that RoPE pairs it with.
    own = tl.load(Head + channels, mask=channels < D, other=0.0)
    paired = tl.load(Head + (channels + D // 2) % D, mask=channels < D, other=0.0)
    return own.to(tl.float32), paired.to(tl.float32)


@triton.jit
def rounded(x, Like):
    return x.to(Like.dtype.element_ty).to(tl.float32)


@triton.jit
def prepare_head(Head, channels, norm, paired_norm, cos, sin, D: tl.constexpr, EPS: tl.constexpr, NORMED: tl.constexpr):
    own, paired = load_halves(Head, channels, D)
    if NORMED:
        inverse = tl.rsqrt(tl.sum(own * own) / D + EPS)
        own = rounded(rounded(own * inverse, Head) * norm, Head)
        paired = rounded(rounded(paired * inverse, Head) * paired_norm, Head)
    return rounded(rounded(own * cos, Head) + rounded(tl.where(channels < D // 2, -paired, paired) * sin, Head), Head)


@triton.jit
def load_tile(Keys, Values, slots, channels, position, D: tl.constexpr):
    offsets = slots[:, None] * D + channels[None, :]
    filled = (slots[:, None] < position) & (channels[None, :] < D)
    keys = tl.load(Keys + offsets, mask=filled, other=0.0, cache_modifier=".cg")
    return keys, tl.load(Values + offsets, mask=filled, other=0.0, cache_modifier=".cg")


@triton.jit
def fold_tile(query, keys, values, filled, peak, total, mixed):
    # One round of the online softmax.
    scores = tl.where(filled, tl.sum(keys.to(tl.float32) * query[None, :], 1), float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores))
    weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
    return new_peak, total * fade + tl.sum(weights), mixed * fade + tl.sum(values.to(tl.float32) * weights[:, None], 0)


@triton.jit
def chained_attend(
    QKV,
    QNorm,
    KNorm,
    Keys,
    Values,
    Position,
    Cos,
    Sin,
    Y,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    CAPACITY: tl.constexpr,
    EPS: tl.constexpr,
    NORMED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
):
    head = tl.program_id(0)
    group = head // (HEADS // KV_HEADS)
    channels = tl.arange(0, BLOCK_D)
    split = tl.program_id(1)
    slots = split * BLOCK_T + tl.arange(0, BLOCK_T)
    GroupKeys = Keys + group * CAPACITY * D
    GroupValues = Values + group * CAPACITY * D

    # The kernel ahead is the QKV projection, so the position and the older cache entries are already final.
    # They are read past the L1 cache, which only the wait is sure to refresh.
    position = tl.minimum(tl.load(Position, cache_modifier=".cg").to(tl.int32), CAPACITY - 1)
    cos = tl.load(Cos + position * D + channels, mask=channels < D, other=0.0).to(tl.float32)
    sin = tl.load(Sin + position * D + channels, mask=channels < D, other=0.0).to(tl.float32)
    q_norm, q_paired = load_halves(QNorm, channels, D)
    k_norm, k_paired = load_halves(KNorm, channels, D)
    keys, values = load_tile(GroupKeys, GroupValues, slots, channels, position, D)

    ready = wait_for_producer(CHAINED)
    Row = QKV + ready
    query = prepare_head(Row + head * D, channels, q_norm, q_paired, cos, sin, D, EPS, NORMED) * D**-0.5
    key = prepare_head(Row + (HEADS + group) * D, channels, k_norm, k_paired, cos, sin, D, EPS, NORMED)
    value = tl.load(Row + (HEADS + KV_HEADS + group) * D + channels, mask=channels < D, other=0.0)
    writes = (channels < D) & (head % (HEADS // KV_HEADS) == 0) & (split == 0)
    tl.store(GroupKeys + ready + position * D + channels, key.to(value.dtype), mask=writes)
    tl.store(GroupValues + ready + position * D + channels, value, mask=writes)

    # The first split starts from the new row. The others give it no weight.
    own = tl.where(split == 0, 1.0, 0.0)
    peak, total, mixed = fold_tile(
        query, keys, values, slots < position, tl.sum(query * key), own, own * value.to(tl.float32)
    )
    if CAPACITY > SPLITS * BLOCK_T:
        for start in range(SPLITS * BLOCK_T, position - split * BLOCK_T, SPLITS * BLOCK_T):
            keys, values = load_tile(GroupKeys, GroupValues, start + slots, channels, position, D)
            peak, total, mixed = fold_tile(query, keys, values, start + slots < position, peak, total, mixed)
    if SPLITS == 1:
        tl.store(Y + ready + head * D + channels, (mixed / total).to(value.dtype), mask=channels < D)
    else:
        Part = Y + ready + (head * SPLITS + split) * (BLOCK_D + 16)
        tl.store(Part + channels, mixed)
        tl.store(Part + BLOCK_D, peak)
        tl.store(Part + BLOCK_D + 1, total)


@triton.jit
def chained_merge(Y, Parts, SPLITS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr):
    head = tl.program_id(0)
    channels = tl.arange(0, BLOCK_D)
    ready = wait_for_producer(CHAINED)
    Part = Parts + ready + (head * SPLITS + tl.arange(0, SPLITS)[:, None]) * (BLOCK_D + 16)
    mixed, peak, total = tl.load(Part + channels[None, :]), tl.load(Part + BLOCK_D), tl.load(Part + BLOCK_D + 1)
    share = tl.exp(peak - tl.max(peak))
    merged = tl.sum(mixed * share, 0) / tl.sum(total * share)
    tl.store(Y + ready + head * D + channels, merged.to(Y.dtype.element_ty), mask=channels < D)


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
    kv_heads, capacity, head_dim = keys.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    block_t, block_d = min(TILE, power_of_two(capacity)), power_of_two(head_dim)
    splits = min(MAX_SPLITS, power_of_two(capacity) // block_t)
    y = qkv.new_empty(1, heads * head_dim)
    # A part is its mixed values, its peak and its total, padded to keep the next one aligned.
    parts = y if splits == 1 else qkv.new_empty(heads, splits, block_d + 16, dtype=torch.float32)
    launch(
        chained_attend,
        (heads, splits),
        *(qkv, *(norms or (cos, cos)), keys, values, position, cos, sin, parts),
        SPLITS=splits,
        HEADS=heads,
        KV_HEADS=kv_heads,
        D=head_dim,
        CAPACITY=capacity,
        EPS=eps,
        NORMED=norms is not None,
        BLOCK_T=block_t,
        BLOCK_D=block_d,
    )
    if splits > 1:
        launch(chained_merge, (heads,), y, parts, SPLITS=splits, D=head_dim, BLOCK_D=block_d)
    return y
