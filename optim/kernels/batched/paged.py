"""Attention over tables of pages: a prompt in tiles of rows, and a step's keys in spans that programs share out."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.batched import MAX_SPANS, Page, Reads
from optim.kernels.batched.attention import rotary_heads
from optim.kernels.batched.matmul import prefetch, sum_parts
from optim.kernels.launch import launch, power_of_two, wait_for_producer

STEP_WARPS = 2
"""They set the order of a row's sums, so they are the same for any number of rows."""


@triton.jit
def load_angles(Cos, Sin, position, channels, D: tl.constexpr):
    cos = tl.load(Cos + position * D + channels, channels < D, 0.0).to(tl.float32)
    sin = tl.load(Sin + position * D + channels, channels < D, 0.0).to(tl.float32)
    return cos, tl.where(channels < D // 2, -sin, sin)


@triton.jit
def page_at(Table, page, dtype: tl.constexpr):
    # A loop asks for this a round ahead, or the page's own loads could not be pipelined as deeply.
    return tl.multiple_of(tl.load(Table + page).to(tl.pointer_type(dtype)), 16)


# fmt: off
@triton.jit
def fold_page(query, Keys, filled, visible, peak, total, mixed, VALUES: tl.constexpr, D: tl.constexpr):
    # One round of the online softmax, in base 2.
    SCALE: tl.constexpr = D**-0.5 * 1.4426950408889634
    keys, values = tl.load(Keys, filled, 0.0), tl.load(Keys + VALUES, filled, 0.0)
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights, fade = tl.exp2(tl.fma(scores, SCALE, -higher[:, None])), tl.exp2(peak - higher)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["layer"])
def chained_attend_steps(
    QKV, QNorm, KNorm, Cos, Sin, Y, Shares, Parts, Totals, Arrivals, layer,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, SPLITS: tl.constexpr,
    EPS: tl.constexpr, SPANS: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
    PREFETCH: tl.constexpr, CHAINED: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * D
    VALUES: tl.constexpr = KV_HEADS * PAGE * D
    dtype: tl.constexpr = Y.dtype.element_ty
    group, Share, channels = tl.program_id(0), Shares + tl.program_id(1) * 6, tl.arange(0, BLOCK_D)[None, :]
    # The kernel ahead wrote none of these.
    Table = tl.load(Share, cache_modifier=".cg").to(tl.pointer_type(tl.int64))
    position = tl.load(Share + 1, cache_modifier=".cg").to(tl.int32)
    row = tl.load(Share + 2, cache_modifier=".cg").to(tl.int32)
    reach = tl.load(Share + 3, cache_modifier=".cg").to(tl.int32)
    way = tl.load(Share + 4, cache_modifier=".cg").to(tl.int32)
    ways = tl.load(Share + 5, cache_modifier=".cg").to(tl.int32)
    cos, sin = load_angles(Cos, Sin, position, channels, D)
    offset = layer * 2 * VALUES + group * PAGE * D
    if PREFETCH and ways > 0:  # its first four pages, a line at a time
        early = tl.minimum(way * reach + tl.arange(0, 4)[:, None], position // PAGE)
        Early = tl.load(Table + early).to(tl.pointer_type(dtype)) + offset
        Early += tl.minimum(tl.arange(0, PAGE * BLOCK_D // 64)[None, :] * 64, PAGE * D - 1)
        prefetch(Early)
        prefetch(Early + VALUES)

    ready = wait_for_producer(CHAINED)
    row, Table = row + ready, Table + ready
    if ways > 0:
        Row, pages, members = QKV + row * SPLITS * WIDTH, position // PAGE + 1, tl.arange(0, BLOCK_G)[:, None]
        Queries, inside = Row + (group * GROUP + members) * D, (members < GROUP) & (channels < D)
        Key, spans = Row + (HEADS + group) * D, tl.cdiv(pages, reach)
        New = page_at(Table, pages - 1, dtype) + offset + position % PAGE * D + channels
        value = sum_parts(Key + KV_HEADS * D + channels, channels < D, WIDTH, SPLITS)
        query = rotary_heads(Queries, QNorm, cos, sin, channels, inside, WIDTH, SPLITS, D, EPS).to(dtype)
        key = rotary_heads(Key, KNorm, cos, sin, channels, channels < D, WIDTH, SPLITS, D, EPS)
        writes = (channels < D) & ((spans - 1) % ways == way)  # the program that will read them back
        tl.store(New, key, writes)
        tl.store(New + VALUES, value, writes)
        tl.debug_barrier()
        # The group's heads are repeated to fill the smallest tile of the matrix units.
        query = tl.reshape(tl.broadcast_to(query[None], (BLOCK_H // BLOCK_G, BLOCK_G, BLOCK_D)), (BLOCK_H, BLOCK_D))
        lines, slots, first = tl.arange(0, BLOCK_H), tl.arange(0, PAGE), row * HEADS + group * GROUP
        heads, kept = first + lines, (lines[:, None] < GROUP) & (channels < D)
        for span in range(way, spans, ways):
            peak, total = tl.full((BLOCK_H,), float("-inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
            mixed = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
            Held = page_at(Table, span * reach, dtype)
            for page in range(span * reach, tl.minimum(pages, (span + 1) * reach)):
                Keys = Held + offset + slots[:, None] * D + channels
                Held = page_at(Table, tl.minimum(page + 1, pages - 1), dtype)
                seen = page * PAGE + slots <= position
                filled = seen[:, None] & (channels < D)
                peak, total, mixed = fold_page(query, Keys, filled, seen[None, :], peak, total, mixed, VALUES, D)
            if spans == 1:
                tl.store(Y + heads[:, None] * D + channels, mixed / total[:, None], kept)
            else:
                tl.store(Parts + (heads[:, None] * SPANS + span) * D + channels, mixed / total[:, None], kept)
                tl.store(Totals + heads * SPANS + span, peak + tl.log2(total), lines < GROUP)
        if spans > 1:  # whichever program is done last merges the spans, always in one order
            tl.debug_barrier()
            if tl.atomic_add(Arrivals + row * KV_HEADS + group, 1, sem="acq_rel") == ways - 1:
                tl.store(Arrivals + row * KV_HEADS + group, 0)
                each = tl.arange(0, SPANS)[:, None]
                for member in tl.static_range(GROUP):
                    at, ran = (first + member) * SPANS + each, each < spans
                    totals = tl.load(Totals + at, ran, float("-inf"), cache_modifier=".cg")
                    parts = tl.load(Parts + at * D + channels, ran & (channels < D), 0.0, cache_modifier=".cg")
                    shares = tl.exp2(totals - tl.max(totals))
                    merged = tl.sum(parts * shares, 0, keep_dims=True) / tl.sum(shares)
                    tl.store(Y + (first + member) * D + channels, merged, channels < D)


@triton.jit
def read_tile(Tile, PAGE: tl.constexpr):
    # Its table, its page's index there, the row that the page's first slot would have, and the slots that it fills.
    Table = tl.load(Tile, cache_modifier=".cg").to(tl.pointer_type(tl.int64))
    position = tl.load(Tile + 1, cache_modifier=".cg").to(tl.int32)
    row = tl.load(Tile + 2, cache_modifier=".cg").to(tl.int32)
    start = position % PAGE
    return Table, position // PAGE, row - start, start, start + tl.load(Tile + 3, cache_modifier=".cg").to(tl.int32)


@triton.jit(do_not_specialize=["layer"])
def chained_rotate_tiles(
    QKV, QNorm, KNorm, Cos, Sin, Y, Tiles, layer,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, SPLITS: tl.constexpr,
    EPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    # Keys and values go to their page. Each query waits in the place of its result.
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * D
    VALUES: tl.constexpr = KV_HEADS * PAGE * D
    head, top = tl.program_id(0), tl.program_id(1) * BLOCK_T
    Table, last, row, start, stop = read_tile(Tiles + tl.program_id(2) * 4, PAGE)

    ready = wait_for_producer(CHAINED)
    if (top < stop) & (top + BLOCK_T > start):
        slots, channels = top + tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_D)[None, :]
        rows, inside = ready + row + slots, (slots >= start) & (slots < stop) & (channels < D)
        cos, sin = load_angles(Cos, Sin, last * PAGE + tl.minimum(slots, stop - 1), channels, D)
        Heads, Norm = QKV + rows * SPLITS * WIDTH + head * D, QNorm if head < HEADS else KNorm
        turned = rotary_heads(Heads, Norm, cos, sin, channels, inside, WIDTH, SPLITS, D, EPS)
        if head < HEADS:
            tl.store(Y + (rows * HEADS + head) * D + channels, turned, inside)
        else:
            Keys = page_at(Table + ready, last, Y.dtype.element_ty) + layer * 2 * VALUES
            New = Keys + ((head - HEADS) * PAGE + slots) * D + channels
            tl.store(New, turned, inside)
            tl.store(New + VALUES, sum_parts(Heads + KV_HEADS * D + channels, inside, WIDTH, SPLITS), inside)


@triton.jit(do_not_specialize=["layer"])
def chained_attend_tiles(
    Y, Tiles, layer,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    VALUES: tl.constexpr = KV_HEADS * PAGE * D
    dtype: tl.constexpr = Y.dtype.element_ty
    head, top = tl.program_id(0), tl.program_id(1) * BLOCK_T
    Table, last, row, start, stop = read_tile(Tiles + tl.program_id(2) * 4, PAGE)

    ready = wait_for_producer(CHAINED)
    row, Table = row + ready, Table + ready
    if (top < stop) & (top + BLOCK_T > start):
        # A row's line in the tile follows from its position, wherever the prompt was cut.
        own, slots, channels = top + tl.arange(0, BLOCK_T)[:, None], tl.arange(0, PAGE), tl.arange(0, BLOCK_D)[None, :]
        Rows = Y + ((row + own) * HEADS + head) * D + channels
        inside = (own >= start) & (own < stop) & (channels < D)
        query, Held = tl.load(Rows, inside, 0.0), page_at(Table, 0, dtype)
        offsets = layer * 2 * VALUES + (head // (HEADS // KV_HEADS) * PAGE + slots[:, None]) * D + channels
        peak = tl.full((BLOCK_T,), float("-inf"), tl.float32)
        total = tl.zeros((BLOCK_T,), tl.float32)
        mixed = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
        for page in range(last):
            Keys, Held = Held + offsets, page_at(Table, page + 1, dtype)
            peak, total, mixed = fold_page(query, Keys, channels < D, None, peak, total, mixed, VALUES, D)
        Keys, filled = Held + offsets, (slots[:, None] < stop) & (channels < D)
        peak, total, mixed = fold_page(query, Keys, filled, slots[None, :] <= own, peak, total, mixed, VALUES, D)
        tl.store(Rows, mixed / total[:, None], inside)


def attend_pages(
    qkv: Tensor, reads: Reads, page: Page, layer: int, cos: Tensor, sin: Tensor,
    norms: tuple[Tensor, Tensor] | None = None, eps: float = 0.0,
) -> Tensor:
    (rows, splits, width), (shares, tiles, arrivals), narrow = qkv.shape, reads, cos.element_size() == 2
    heads = width // page.head_dim - 2 * page.kv_heads
    y, group = cos.new_empty(rows, heads * page.head_dim), heads // page.kv_heads
    tensors, rotary = (qkv, *(norms or (cos, cos)), cos, sin, y), {"SPLITS": splits, "EPS": eps if norms else None}
    shape = {
        "HEADS": heads, "KV_HEADS": page.kv_heads, "PAGE": page.positions, "D": page.head_dim,
        "BLOCK_D": max(16, power_of_two(page.head_dim)), "enable_fp_fusion": False,
    }
    parts = cos.new_empty(len(shares), heads, MAX_SPANS, page.head_dim, dtype=torch.float32)
    launch(
        chained_attend_steps, (page.kv_heads, len(shares)),
        *tensors, shares, parts, parts.new_empty(parts.shape[:3]), arrivals, layer,
        **shape, **rotary, SPANS=MAX_SPANS, BLOCK_G=power_of_two(group), BLOCK_H=max(16, power_of_two(group)),
        PREFETCH=qkv.is_cuda and rows <= 16, num_warps=STEP_WARPS, num_stages=2 + (rows <= 32) if narrow else 1,
    )
    if len(tiles):
        grid = (heads + page.kv_heads, page.positions // 16, len(tiles))
        launch(chained_rotate_tiles, grid, *tensors, tiles, layer, **shape, **rotary, BLOCK_T=16, num_warps=4)
        block = page.positions if narrow else 16
        launch(
            chained_attend_tiles, (heads, page.positions // block, len(tiles)), y, tiles, layer,
            **shape, BLOCK_T=block, num_warps=4, num_stages=3 if narrow else 1,
        )
    return y
# fmt: on
