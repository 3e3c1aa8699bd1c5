"""Everything between a layer's QKV and output projections for one row, and the part before attention for a prompt.

Each query head's keys are dealt out to SPLITS programs, a tile at a time, and a second kernel merges their results.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, wait_for_producer

TILE, MAX_SPLITS, WARPS = 32, 32, 2
MERGED_CHANNELS = 8


@triton.jit
def load_halves(Head, channels, D: tl.constexpr):
    # A head's channels, and for each the channel that RoPE pairs it with.
    own = tl.load(Head + channels, mask=channels < D, other=0.0)
    paired = tl.load(Head + channels + tl.where(channels < D // 2, D // 2, -(D // 2)), mask=channels < D, other=0.0)
    return own.to(tl.float32), paired.to(tl.float32)


@triton.jit
def load_rotary(Norm, Cos, Sin, position, channels, D: tl.constexpr, NORMED: tl.constexpr):
    # What the norm's weight and RoPE together multiply those two by.
    cos = tl.load(Cos + position * D + channels, mask=channels < D, other=0.0).to(tl.float32)
    sin = tl.load(Sin + position * D + channels, mask=channels < D, other=0.0).to(tl.float32)
    sin = tl.where(channels < D // 2, -sin, sin)
    if NORMED:
        own, paired = load_halves(Norm, channels, D)
        cos, sin = cos * own, sin * paired
    return cos, sin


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
def add_three(a, b, c, other_a, other_b, other_c):
    return a + other_a, b + other_b, c + other_c


# fmt: off
@triton.jit
def chained_attend(
    QKV, QNorm, KNorm, Keys, Values, Position, Cos, Sin, Y,
    SPLITS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, CAPACITY: tl.constexpr,
    EPS: tl.constexpr, NORMED: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    head, split = tl.program_id(0), tl.program_id(1)
    group, channels = head // (HEADS // KV_HEADS), tl.arange(0, BLOCK_D)
    slots = split * BLOCK_T + tl.arange(0, BLOCK_T)
    GroupKeys, GroupValues = Keys + group * CAPACITY * D, Values + group * CAPACITY * D

    # The kernel ahead is the QKV projection, so the position and the older cache entries are already final.
    # They are read past the L1 cache, which only the wait is sure to refresh.
    position = tl.minimum(tl.load(Position, cache_modifier=".cg").to(tl.int32), CAPACITY - 1)
    if SPLITS == 1 or split * BLOCK_T < tl.maximum(position, 1):
        q_cos, q_sin = load_rotary(QNorm, Cos, Sin, position, channels, D, NORMED)
        k_cos, k_sin = load_rotary(KNorm, Cos, Sin, position, channels, D, NORMED)
        keys, values = load_tile(GroupKeys, GroupValues, slots, channels, position, D)

        ready = wait_for_producer(CHAINED)
        q, q_paired = load_halves(QKV + ready + head * D, channels, D)
        k, k_paired = load_halves(QKV + ready + (HEADS + group) * D, channels, D)
        value = tl.load(QKV + ready + (HEADS + KV_HEADS + group) * D + channels, mask=channels < D, other=0.0)
        # Or the assembler would put each load off until its first use, and their latencies would add up.
        q += 0.0 * (k + value.to(tl.float32))
        k += 0.0 * q
        query, key = (q * q_cos + q_paired * q_sin) * D**-0.5, k * k_cos + k_paired * k_sin
        q_squares, k_squares, score = tl.reduce((q * q, k * k, query * key), 0, add_three)
        if NORMED:
            q_inverse, k_inverse = tl.rsqrt(q_squares / D + EPS), tl.rsqrt(k_squares / D + EPS)
            query, key, score = query * q_inverse, key * k_inverse, score * q_inverse * k_inverse

        # The first split starts from the new row. The others give it no weight.
        own = tl.where(split == 0, 1.0, 0.0)
        peak, total, mixed = fold_tile(query, keys, values, slots < position, score, own, own * value.to(tl.float32))
        if CAPACITY > SPLITS * BLOCK_T:
            for start in range(SPLITS * BLOCK_T, position - split * BLOCK_T, SPLITS * BLOCK_T):
                keys, values = load_tile(GroupKeys, GroupValues, start + slots, channels, position, D)
                peak, total, mixed = fold_tile(query, keys, values, start + slots < position, peak, total, mixed)
        if SPLITS == 1:
            tl.store(Y + ready + head * D + channels, (mixed / total).to(value.dtype), mask=channels < D)
        else:
            Part = Y + ready + (head * SPLITS + split) * 2 * BLOCK_D + channels
            tl.store(Part, mixed / tl.maximum(total, 1e-30))
            tl.store(Part + BLOCK_D, peak + tl.log(total))
        writes = (channels < D) & (head % (HEADS // KV_HEADS) == 0) & (split == 0)
        tl.store(GroupKeys + ready + position * D + channels, key.to(value.dtype), mask=writes)
        tl.store(GroupValues + ready + position * D + channels, value, mask=writes)


@triton.jit
def chained_merge(
    Y, Parts, Position,
    SPLITS: tl.constexpr, D: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr, CHAINED: tl.constexpr,
):
    head, channels = tl.program_id(0), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    splits = tl.arange(0, SPLITS)[:, None]
    ran = splits * BLOCK_T < tl.maximum(tl.load(Position, cache_modifier=".cg"), 1)
    ready = wait_for_producer(CHAINED)
    Part = Parts + ready + (head * SPLITS + splits) * 2 * BLOCK_D + channels[None, :]
    mixed, log_total = tl.load(Part, ran, 0.0), tl.load(Part + BLOCK_D, ran, float("-inf"))
    share = tl.exp(log_total - tl.max(log_total + 0.0 * mixed, 0, keep_dims=True))
    merged = tl.sum(mixed * share, 0) / tl.sum(share, 0)
    tl.store(Y + ready + head * D + channels, merged.to(Y.dtype.element_ty), mask=channels < D)


@triton.jit
def chained_rotary_prefill(
    QKV, QNorm, KNorm, Keys, Values, Cos, Sin, Queries,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, CAPACITY: tl.constexpr,
    EPS: tl.constexpr, NORMED: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    row, group, channels = wait_for_producer(CHAINED) + tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)
    Row, cached = QKV + row * (HEADS + 2 * KV_HEADS) * D, (group * CAPACITY + row) * D + channels
    value = tl.load(Row + (HEADS + KV_HEADS + group) * D + channels, mask=channels < D)
    key = rotary_head(Row + (HEADS + group) * D, KNorm, Cos, Sin, row, channels, D, EPS, NORMED)
    for member in tl.static_range(HEADS // KV_HEADS):
        head = group * (HEADS // KV_HEADS) + member
        query = rotary_head(Row + head * D, QNorm, Cos, Sin, row, channels, D, EPS, NORMED)
        tl.store(Queries + (row * HEADS + head) * D + channels, query, mask=channels < D)
    tl.store(Keys + cached, key, mask=channels < D)
    tl.store(Values + cached, value, mask=channels < D)
# fmt: on


@triton.jit
def rotary_head(Head, Norm, Cos, Sin, position, channels, D: tl.constexpr, EPS: tl.constexpr, NORMED: tl.constexpr):
    own, paired = load_halves(Head, channels, D)
    cos, sin = load_rotary(Norm, Cos, Sin, position, channels, D, NORMED)
    rotated = own * cos + paired * sin
    if NORMED:
        rotated *= tl.rsqrt(tl.sum(own * own) / D + EPS)
    return rotated.to(Head.dtype.element_ty)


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
    shape = {"SPLITS": splits, "D": head_dim, "BLOCK_T": block_t, "BLOCK_D": block_d}
    y = qkv.new_empty(1, heads * head_dim)
    # A part is its result, and the log of its softmax's total: once for each channel, so that the two load alike.
    parts = y if splits == 1 else qkv.new_empty(heads, splits, 2, block_d, dtype=torch.float32)
    launch(
        chained_attend,
        (heads, splits),
        *(qkv, *(norms or (cos, cos)), keys, values, position, cos, sin, parts),
        HEADS=heads,
        KV_HEADS=kv_heads,
        CAPACITY=capacity,
        EPS=eps,
        NORMED=norms is not None,
        num_warps=WARPS,
        **shape,
    )
    if splits > 1:
        block_c = min(MERGED_CHANNELS, block_d)
        launch(chained_merge, (heads, block_d // block_c), y, parts, position, **shape, BLOCK_C=block_c, num_warps=1)
    return y


def rotary_prefill(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 0.0,
) -> Tensor:
    kv_heads, capacity, head_dim = keys.shape
    queries = qkv.new_empty(len(qkv), qkv.shape[1] // head_dim - 2 * kv_heads, head_dim)
    launch(
        chained_rotary_prefill,
        (len(qkv), kv_heads),
        *(qkv, *(norms or (cos, cos)), keys, values, cos, sin, queries),
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        D=head_dim,
        CAPACITY=capacity,
        EPS=eps,
        NORMED=norms is not None,
        BLOCK_D=power_of_two(head_dim),
        num_warps=1,
    )
    return queries
