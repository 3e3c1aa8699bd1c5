"""Everything between a layer's QKV and output projections, for rows that each have a cache and a position."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.batched import Page
from optim.kernels.batched.matmul import sum_parts
from optim.kernels.launch import launch, power_of_two, wait_for_producer


# fmt: off
@triton.jit
def rotary_heads(
    Heads, Norm, cos, sin, channels, inside,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, D: tl.constexpr, EPS: tl.constexpr,
):
    pairs = channels + tl.where(channels < D // 2, D // 2, -(D // 2))
    own, paired = sum_parts(Heads + channels, inside, WIDTH, SPLITS), sum_parts(Heads + pairs, inside, WIDTH, SPLITS)
    if EPS is None:
        return own * cos + paired * sin
    else:
        cos *= tl.load(Norm + channels, channels < D, 0.0).to(tl.float32)
        sin *= tl.load(Norm + pairs, channels < D, 0.0).to(tl.float32)
        return (own * cos + paired * sin) * tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / D + EPS)


@triton.jit(do_not_specialize=["layer"])
def chained_attend_rows(
    QKV, QNorm, KNorm, Caches, Positions, Cos, Sin, Y, layer,
    LAYERS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr,
    SPLITS: tl.constexpr, EPS: tl.constexpr, WRITE: tl.constexpr, READ: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * D
    VALUES: tl.constexpr = KV_HEADS * PAGE * D
    dtype: tl.constexpr = Y.dtype.element_ty
    row, group, channels = tl.program_id(1), tl.program_id(0), tl.arange(0, BLOCK_D)[None, :]
    # The kernel ahead wrote none of these.
    position = tl.load(Positions + row, cache_modifier=".cg").to(tl.int32)
    Cache = tl.multiple_of(tl.load(Caches + row, cache_modifier=".cg").to(tl.pointer_type(dtype)), 16)
    cos = tl.load(Cos + tl.maximum(position, 0) * D + channels, channels < D, 0.0).to(tl.float32)
    sin = tl.load(Sin + tl.maximum(position, 0) * D + channels, channels < D, 0.0).to(tl.float32)
    sin = tl.where(channels < D // 2, -sin, sin)

    ready = wait_for_producer(CHAINED)
    Row, Keys = QKV + ready + row * SPLITS * WIDTH, Cache + ready + layer * 2 * VALUES + group * PAGE * D
    if position >= 0:
        if READ:
            members = tl.arange(0, BLOCK_G)[:, None]
            Queries, inside = Row + (group * GROUP + members) * D, (members < GROUP) & (channels < D)
            query = rotary_heads(Queries, QNorm, cos, sin, channels, inside, WIDTH, SPLITS, D, EPS).to(dtype)
        if WRITE:
            Key = Row + (HEADS + group) * D
            key = rotary_heads(Key, KNorm, cos, sin, channels, channels < D, WIDTH, SPLITS, D, EPS)
            value = sum_parts(Key + KV_HEADS * D + channels, channels < D, WIDTH, SPLITS)
            New = Keys + (position // PAGE).to(tl.int64) * (LAYERS * 2 * VALUES) + position % PAGE * D + channels
            tl.store(New, key, channels < D)
            tl.store(New + VALUES, value, channels < D)
            tl.debug_barrier()
        if READ:
            # The group's heads are repeated to fill the smallest tile of the matrix units.
            query = tl.reshape(tl.broadcast_to(query[None], (BLOCK_H // BLOCK_G, BLOCK_G, BLOCK_D)), (BLOCK_H, BLOCK_D))
            peak, total = tl.full((BLOCK_H,), float("-inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
            mixed, slots = tl.zeros((BLOCK_H, BLOCK_D), tl.float32), tl.arange(0, PAGE)
            for page in range(position // PAGE + 1):
                filled = page * PAGE + slots <= position
                Tile = Keys + tl.cast(page, tl.int64) * (LAYERS * 2 * VALUES) + slots[:, None] * D + channels
                keys = tl.load(Tile, filled[:, None] & (channels < D), 0.0)
                values = tl.load(Tile + VALUES, filled[:, None] & (channels < D), 0.0)
                scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * D**-0.5
                scores = tl.where(filled[None, :], scores, float("-inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
                mixed = tl.dot(weights.to(dtype), values, mixed * fade[:, None], input_precision="ieee")
                peak, total = higher, total * fade + tl.sum(weights, 1)
            heads = tl.arange(0, BLOCK_H)[:, None]
            at = ready + (row * HEADS + group * GROUP + heads) * D + channels
            tl.store(Y + at, mixed / total[:, None], (heads < GROUP) & (channels < D))


def attend(
    qkv: Tensor, caches: Tensor, positions: Tensor, page: Page, layer: int, cos: Tensor, sin: Tensor,
    norms: tuple[Tensor, Tensor] | None = None, eps: float = 0.0, *, packed: bool = True,
) -> Tensor:
    rows, splits, width = qkv.shape
    heads = width // page.head_dim - 2 * page.kv_heads
    y, group = cos.new_empty(rows, heads * page.head_dim), power_of_two(heads // page.kv_heads)
    for write, read in ((True, False), (False, True)) if packed else ((True, True),):
        launch(
            chained_attend_rows, (page.kv_heads, rows),
            qkv, *(norms or (cos, cos)), caches, positions, cos, sin, y, layer,
            LAYERS=page.layers, HEADS=heads, KV_HEADS=page.kv_heads, PAGE=page.positions, D=page.head_dim,
            SPLITS=splits, EPS=eps if norms else None, WRITE=write, READ=read,
            BLOCK_G=group, BLOCK_H=max(16, group), BLOCK_D=max(16, power_of_two(page.head_dim)),
            num_warps=2 if read and page.positions > 16 else 1,
            num_stages=2 if page.positions > 16 and cos.element_size() == 2 else 1,
        )
    return y
# fmt: on
