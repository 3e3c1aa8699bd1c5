"""The Triton twin of `reference.attend`: one kernel rounds the keys and values, and a second attends.

Tensor cores want an FP8 operand's four adjacent columns in one thread, and leave a product's columns there in pairs.
Rather than move weights between threads, the keys are stored in the order that makes the two agree.
"""

from __future__ import annotations

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from optim.kernels.fp8_attention.reference import HEADROOM, SAMPLED, TILE
from optim.kernels.launch import launch, wait_for_producer

BLOCK_Q = 64
REGISTERS = 168
"""Few enough for three programs on each multiprocessor, so that one's softmax overlaps another's products."""


@triton.jit
def smoothed(source, rows, length, SIZE: tl.constexpr, SAMPLED: tl.constexpr):
    lane, inside = tl.arange(0, SIZE)[None, :], rows[:, None] < length
    sample = tl.load(source + (tl.arange(0, SAMPLED) * length // SAMPLED)[:, None] * SIZE + lane)
    mean = tl.sum(sample.to(tl.float32), 0) / SAMPLED
    wide = tl.where(inside, tl.load(source + rows[:, None] * SIZE + lane, inside).to(tl.float32) - mean[None, :], 0.0)
    scale = tl.maximum(tl.max(tl.abs(wide)), 1e-12) / 448.0
    return (wide * (1.0 / scale)).to(tl.float8e4nv), scale, mean


# fmt: off
@triton.jit(do_not_specialize=["length", "capacity"])
def chained_smooth(
    keys, values, small_keys, small_values, scales, means, length, capacity,
    SIZE: tl.constexpr, TILE: tl.constexpr, SAMPLED: tl.constexpr, CHAINED: tl.constexpr,
):
    head, slots, lane = tl.program_id(1) + wait_for_producer(CHAINED), tl.arange(0, TILE), tl.arange(0, SIZE)
    tile, rows = head * tl.num_programs(0) + tl.program_id(0), tl.program_id(0) * TILE + slots
    if tl.program_id(2) == 0:
        reordered = (rows & ~14) | ((rows & 6) << 1) | ((rows & 8) >> 2)
        small, scale, mean = smoothed(keys + head * capacity * SIZE, reordered, length, SIZE, SAMPLED)
        tl.store(small_keys + (tile * TILE + slots[:, None]) * SIZE + lane[None, :], small)
    else:
        small, scale, mean = smoothed(values + head * capacity * SIZE, rows, length, SIZE, SAMPLED)
        tl.store(small_values + (tile * SIZE + lane[None, :]) * TILE + slots[:, None], small)
        tl.store(means + head * SIZE + lane, mean, tl.program_id(0) == 0)
    tl.store(scales + 2 * tile + tl.program_id(2), scale)


@triton.jit(do_not_specialize=["tokens", "length"])
def chained_attend_fp8(
    q, small_keys, small_values, scales, means, parts, log_sums, tokens, length,
    SIZE: tl.constexpr, TILE: tl.constexpr, HEADROOM: tl.constexpr, BLOCK_Q: tl.constexpr, CHAINED: tl.constexpr,
):
    split, splits, head = tl.program_id(1), tl.num_programs(1), tl.program_id(2) + wait_for_producer(CHAINED)
    rows, lane, tiles = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.arange(0, SIZE), tl.cdiv(length, TILE)
    inside = rows[:, None] < tokens
    wide = tl.load(q + (head * tokens + rows[:, None]) * SIZE + lane[None, :], inside, 0.0).to(tl.float32)
    q_scale = tl.maximum(tl.max(tl.abs(wide), 1), 1e-12) / 448.0
    queries = (wide / q_scale[:, None]).to(tl.float8e4nv)
    q_scale *= SIZE**-0.5 * 1.442695041
    peak, total = tl.full((BLOCK_Q,), float("-inf"), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    mixed, unit = tl.zeros((BLOCK_Q, SIZE), tl.float32), 1.0  # in units of the last tile's values
    for tile in range(head * tiles + split * tiles // splits, head * tiles + (split + 1) * tiles // splits):
        gain, v_scale = q_scale * tl.load(scales + 2 * tile), tl.load(scales + 2 * tile + 1)
        scores = tl.dot(queries, small_keys.load([tile * TILE, 0]).T)
        higher = tl.maximum(peak, tl.max(scores, 1) * gain - HEADROOM)
        weights, fade = tl.exp2(scores * gain[:, None] - higher[:, None]), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        weights = weights.reshape(BLOCK_Q, TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(BLOCK_Q, TILE)
        # Tensor cores add FP8 products with few bits, so each tile's sum joins the rest outside them.
        added = tl.dot(weights.to(tl.float8e4nv), small_values.load([tile * SIZE, 0]).T)
        mixed = tl.fma(mixed, (fade * (unit / v_scale))[:, None], added)
        peak, unit = higher, v_scale
    if split == splits - 1:  # in place of a mask: the last tile's padding scored 0, and had no value
        total -= (tiles * TILE - length) * tl.exp2(-peak)
    slots, mean = (head * splits + split) * tokens + rows, tl.load(means + head * SIZE + lane)
    found = mixed * (unit / total)[:, None] + mean[None, :]
    tl.store(parts + slots[:, None] * SIZE + lane[None, :], found.to(parts.dtype.element_ty), inside)
    tl.store(log_sums + slots, (peak + tl.log2(total)) * 0.69314718, rows < tokens)


def attend(q: Tensor, keys: Tensor, values: Tensor, kv_splits: int = 1) -> tuple[Tensor, Tensor]:
    (heads, tokens, size), length = q.shape, keys.shape[1]
    tiles = -(-length // TILE)
    small_keys, small_values = q.new_empty(2, heads * tiles * TILE, size, dtype=torch.float8_e4m3fn)
    new = partial(q.new_empty, dtype=torch.float32)
    scales, means, log_sums = new(heads, tiles, 2), new(heads, size), new(heads, kv_splits, tokens)
    parts = q.new_empty(heads, kv_splits, tokens, size)
    launch(
        chained_smooth, (tiles, heads, 2), keys, values, small_keys, small_values, scales, means,
        length, keys.stride(0) // size, SIZE=size, TILE=TILE, SAMPLED=SAMPLED,
    )
    launch(
        chained_attend_fp8, (-(-tokens // BLOCK_Q), kv_splits, heads), q,
        TensorDescriptor.from_tensor(small_keys, [TILE, size]),
        TensorDescriptor.from_tensor(small_values.view(-1, TILE), [size, TILE]),
        scales, means, parts, log_sums, tokens, length, SIZE=size, TILE=TILE, HEADROOM=HEADROOM, BLOCK_Q=BLOCK_Q,
        num_stages=2, maxnreg=REGISTERS,
    )
    return parts, log_sums
# fmt: on
