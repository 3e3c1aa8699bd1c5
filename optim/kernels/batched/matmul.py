"""A linear layer for many rows, and the residual add and norm that follow one.

Each sum runs over K in one order, whatever the tile. Where K is split between programs, the split follows from the
weight's shape alone, and the next kernel adds the parts. With many rows, one program makes the same parts and adds them
in the same order. Sizes are arguments, so that a cold worker compiles little.

Weights are read in their stored order, by plain loads. TMA gains little for 8-bit ones, and packing them in pairs,
which is faster up to 64 rows, needs a second copy. A tile of two warps is a fifth faster for a few rows, but Triton
then deals 8-bit columns out to the matrix instructions in another order, so a row's bits would depend on its company.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.hardware import shared_bytes
from optim.kernels.batched import ScaledRows
from optim.kernels.launch import launch, power_of_two, wait_for_producer

PROGRAMS = 128
"""K is split until one tile of rows keeps about this many multiprocessors busy."""
MAX_SPLITS = 8
WIDENED_ROWS = 1024
"""From so many rows on, 8-bit weights are widened once beforehand, and not by every tile. The bits are the same."""

# Four weights become BF16 by moving their bits, as the GPU's own conversions are slower.
# An int8 is 128 plus its low seven bits, less 128, or less 256 if its sign is set.
FROM_INT8 = tl.constexpr("""{
    .reg .b32 a, b, c, d, one; mov.b32 one, 0x3f803f80;
    prmt.b32 a, $2, 0x43, 0x4140; prmt.b32 b, $2, 0x43, 0x4342;
    lop3.b32 c, a, 0xff80ff80, 0x80008000, 0xea; lop3.b32 d, b, 0xff80ff80, 0x80008000, 0xea;
    and.b32 a, a, 0xff7fff7f; and.b32 b, b, 0xff7fff7f;
    fma.rn.bf16x2 $0, a, one, c; fma.rn.bf16x2 $1, b, one, d;
}""")
# In their new places, the bits of an E4M3 value are that value over 2^120.
FROM_E4M3 = tl.constexpr("""{
    .reg .b32 a, b, up, zero; mov.b32 up, 0x7b807b80; mov.b32 zero, 0x80008000;
    prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xb3a2;
    shl.b32 a, a, 4; shl.b32 b, b, 4;
    and.b32 a, a, 0x87f087f0; and.b32 b, b, 0x87f087f0;
    fma.rn.bf16x2 $0, a, up, zero; fma.rn.bf16x2 $1, b, up, zero;
}""")


@triton.jit
def prefetch(Lines):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [Lines], tl.int32, False, 1)


@triton.jit
def to_bfloat16(weight):
    assembly: tl.constexpr = FROM_INT8 if weight.dtype == tl.int8 else FROM_E4M3
    return tl.inline_asm_elementwise(assembly, "=r,=r,r", [weight.to(tl.int8, bitcast=True)], tl.bfloat16, True, 4)


@triton.jit
def chained_widen(Weight, Y, count, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weight = to_bfloat16(tl.load(Weight + at, at < count))
    tl.store(Y + wait_for_producer(CHAINED) + at, weight, at < count)


@triton.jit
def sum_parts(Parts, inside, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    total = tl.load(Parts, inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(Parts + split * WIDTH, inside, 0.0)
    return total


# fmt: off
@triton.jit
def product(Weights, Inputs, span, EVEN: tl.constexpr, PTX: tl.constexpr, BLOCK_K: tl.constexpr):
    WIDENED: tl.constexpr = Weights.dtype.element_ty != Inputs.dtype.element_ty
    y = tl.zeros((Weights.shape[0], Inputs.shape[1]), tl.float32)
    for start in range(0, span, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        if EVEN:
            weight, x = tl.load(Weights + inner[None, :]), tl.load(Inputs + inner[:, None])
        else:
            weight = tl.load(Weights + inner[None, :], inner[None, :] < span, 0.0)
            x = tl.load(Inputs + inner[:, None], inner[:, None] < span, 0.0)
        if WIDENED and x.dtype == tl.bfloat16:
            weight = to_bfloat16(weight)
        y = tl.dot(weight.to(x.dtype), x, y, input_precision="ieee")
        if WIDENED and PTX:
            # Using the sum makes the loop wait for it. Otherwise Triton overwrites the registers that hold the widened
            # weights while the matrix units may still be reading them, which now and then gives a NaN.
            y = tl.inline_asm_elementwise("", "=f,0", [y], tl.float32, False, 1)
    return y


@triton.jit(do_not_specialize=["count", "folds"])
def chained_matmul(
    X, RowScale, Weight, Scale, Bias, Y, count, folds, n, k, span, width,
    SCALED: tl.constexpr, BIASED: tl.constexpr, GATED: tl.constexpr, FOLDED: tl.constexpr, EVEN: tl.constexpr,
    PTX: tl.constexpr, JUST_WIDENED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    # The weights are the left operand: the matrix units want 64 rows of that one, and can take it from registers.
    tile, split = tl.program_id(1), tl.program_id(2)
    outputs = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.minimum(outputs, n - 1)
    if GATED:  # each gate beside the output that it gates
        columns = columns // 2 + columns % 2 * width
    Weights = Weight + columns.to(tl.int64)[:, None] * k + split * span
    if PTX:  # fetching more than two lines ahead, or the next product's weights, only loses time
        LINE: tl.constexpr = 1024 // Weight.dtype.element_ty.primitive_bitwidth
        if tl.program_id(0) == 0:
            prefetch(Weights + tl.minimum(tl.arange(0, 2) * LINE, span - 1)[None, :])
    scale = tl.load(Scale + columns)[:, None] if SCALED else 1.0
    bias = tl.load(Bias + columns, split == 0, 0.0).to(tl.float32)[:, None] if BIASED else 0.0

    ready = wait_for_producer(CHAINED)
    if JUST_WIDENED:
        Weights += ready
    rows = ready + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    read = tl.minimum(rows, count - 1)[None, :]
    Inputs = X + read * k + split * span
    row_scale = tl.load(RowScale + read) if X.dtype.element_ty == tl.float8e4nv else 1.0
    y = product(Weights, Inputs, span, EVEN, PTX, BLOCK_K) * scale * row_scale + bias
    if FOLDED:
        for fold in range(1, folds):
            y += product(Weights + fold * span, Inputs + fold * span, span, EVEN, PTX, BLOCK_K) * scale * row_scale
    y = tl.trans(y)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N // 2, 2)))
        halves = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        inside = (rows[:, None] < count) & (halves < width)
        tl.store(Y + rows[:, None] * width + halves, gate * tl.sigmoid(gate) * up, inside)
    else:
        inside = (rows[:, None] < count) & (outputs[None, :] < n)
        tl.store(Y + rows[:, None] * width + split * n + outputs[None, :], y, inside)


@triton.jit
def store_row(Y, Scale, row, columns, y, K: tl.constexpr):
    if Y.dtype.element_ty == tl.float8e4nv:
        scale = tl.maximum(tl.max(tl.abs(y)), 1e-20) / 448
        tl.store(Scale + row, scale)
        y /= scale
    tl.store(Y + row * K + columns, y, columns < K)


@triton.jit(do_not_specialize=["splits"])
def chained_add_norm_rows(
    Residual, Parts, Weight, Total, Y, Scale, splits,
    K: tl.constexpr, SPLITS: tl.constexpr, EPS: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    columns = tl.arange(0, BLOCK_K)
    inside = columns < K
    weight = tl.load(Weight + columns, inside, 0.0).to(tl.float32)
    row = wait_for_producer(CHAINED) + tl.program_id(0)
    x = tl.load(Residual + row * K + columns, inside, 0.0).to(tl.float32)
    if SPLITS > 0:
        # One program serves folded parts and others. Compiled for each, Triton might order the norm's sum differently.
        Parts += row * splits * K + columns
        delta = tl.load(Parts, inside, 0.0).to(tl.float32)
        for split in tl.static_range(1, SPLITS):
            delta += tl.load(Parts + split * K, inside & (split < splits), 0.0)
        x += delta
        tl.store(Total + row * K + columns, x, inside)
    store_row(Y, Scale, row, columns, x * tl.rsqrt(tl.sum(x * x) / K + EPS) * weight, K)


@triton.jit
def chained_quantise_rows(X, Y, Scale, K: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr):
    row, columns = wait_for_producer(CHAINED) + tl.program_id(0), tl.arange(0, BLOCK_K)
    store_row(Y, Scale, row, columns, tl.load(X + row * K + columns, columns < K, 0.0).to(tl.float32), K)


def splits_of(outputs: int, inputs: int, programs: int = PROGRAMS) -> int:
    """With 0 `inputs`, the most that any weight with these outputs has."""
    splits = 1
    while splits < MAX_SPLITS and 2 * splits * outputs <= 64 * programs and inputs % (256 * splits) == 0:
        splits *= 2
    return splits


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    folded: bool = False
    """One program makes all of a sum's parts, and adds them."""


def tile(rows: int, splits: int, x: Tensor, weight: Tensor) -> Tile:
    """A fixed rule, fitted to timings on an H100, as autotuning would be paid by every cold worker."""
    outputs, span, least = len(weight), weight.shape[1] // splits, min(64, max(16, power_of_two(rows)))

    def waves(block_rows: int, block_outputs: int) -> float:
        return -(-rows // block_rows) * -(-outputs // block_outputs) * splits / PROGRAMS

    if x.element_size() == 4:
        return Tile(16, 64, 32, 4, 2, rows > 256)
    if x.element_size() == 1:
        if rows % 256 == 0 and splits == 1 and (waves(256, 128) >= 3 or 0.7 < waves(256, 128) <= 1):
            return Tile(256, 128, 128, 8, 4)
        if rows % 128 == 0 and (count := waves(128, 128) / splits) > 0.7:
            return Tile(128, 128, 128, 4, 3) if 1 < count <= 1.5 and splits == 1 else Tile(128, 128, 128, 8, 5, True)
        if rows % 128 == 0 and (count := waves(128, 64)) > 0.7:
            return Tile(128, 64, 128, 4, 6 if count <= 1 else 4, count >= splits)
        if (count := waves(least, 64)) <= 1 or rows <= 16:
            return Tile(least, 64, 256, 4, 5)
        return Tile(least, 64, 128, 4, 6 if count <= 2 else 4)
    if rows % 256 == 0 and waves(256, 128) >= 3:
        return Tile(256, 128, 64, 8, 4)
    if rows >= WIDENED_ROWS and weight.element_size() == 2:
        return Tile(128, 128, 64, 8, 5, True)
    if rows > 64 and rows != 192:
        deep, count = waves(128, 64) <= 1 and span >= 1024, waves(128, 64) / splits
        return Tile(128, 64, 128 if deep else 64, 4, 4, count % 2 == 0 or (count >= 1.5 and span <= 1024))
    if span % 256 == 0 and span >= 1024 and (waves(64, 64) <= 1 if rows > 32 else span >= 4096):
        return Tile(least, 64, 256, 4, 3 if rows > 32 else 4)
    return Tile(least, 64, 64 if span % 128 else 128, 4, 3 if rows > 32 else 4)


def matmul(
    x: Tensor | ScaledRows, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None,
    *, gated: bool = False, parts: bool = False, foldable: bool = False, tiles: Tensor | None = None,
) -> Tensor:
    x, row_scale, dtype = x if isinstance(x, ScaledRows) else (x, x, x.dtype)
    rows, (outputs, inputs), narrow = len(x), weight.shape, x.element_size() == 1
    if widen := rows >= WIDENED_ROWS and weight.element_size() == 1 and x.dtype == torch.bfloat16:
        weight = widened(weight)
    splits = splits_of(outputs, inputs, PROGRAMS >> narrow) if parts else 1
    block, span = tile(rows, splits, x, weight), inputs // splits
    if parts and (splits > 1 or not narrow):
        dtype = torch.float32
    folds, splits = (splits, 1) if block.folded and foldable else (1, splits)
    y = x.new_empty((rows, splits, outputs) if parts else (rows, outputs >> gated), dtype=dtype)
    grid = (-(-rows // block.rows), -(-outputs // block.outputs), splits)
    stage = block.inputs * (block.rows * x.element_size() + block.outputs * weight.element_size())
    launch(
        chained_matmul, grid,
        x, row_scale, weight, *(x if part is None else part for part in (scale, bias)), y,
        rows, folds, outputs, inputs, span, y.stride(0),
        SCALED=scale is not None, BIASED=bias is not None, GATED=gated, FOLDED=folds > 1, EVEN=span % block.inputs == 0,
        PTX=x.is_cuda, JUST_WIDENED=widen, BLOCK_M=block.rows, BLOCK_N=block.outputs, BLOCK_K=block.inputs,
        num_warps=block.warps, num_stages=min(block.stages, shared_bytes(x.device) // stage),
        enable_fp_fusion=False,  # or the compiler might contract a product and a sum under one tile and not another
    )
    return y


def widened(weight: Tensor) -> Tensor:
    y, count = torch.empty_like(weight, dtype=torch.bfloat16), weight.numel()
    launch(chained_widen, (-(-count // 4096),), weight, y, count, BLOCK=4096)
    return y


def _scaled_like(x: Tensor, dtype: torch.dtype) -> ScaledRows:
    return ScaledRows(torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32), dtype)


def add_norm(
    parts: Tensor | None, residual: Tensor, weight: Tensor, eps: float, *, quantised: bool = False
) -> tuple[Tensor | ScaledRows, Tensor]:
    y = _scaled_like(residual, weight.dtype) if quantised else torch.empty_like(residual, dtype=weight.dtype)
    (rows, width), total = residual.shape, residual if parts is None else torch.empty_like(residual)
    launch(
        chained_add_norm_rows, (rows,), residual, residual if parts is None else parts, weight, total,
        *(y[:2] if isinstance(y, ScaledRows) else (y, y)), 0 if parts is None else parts.shape[1],
        K=width, SPLITS=0 if parts is None else splits_of(width, 0), EPS=eps, BLOCK_K=power_of_two(width),
        num_warps=16, enable_fp_fusion=False,
    )
    return y, total


def quantise(x: Tensor) -> ScaledRows:
    y, (rows, width) = _scaled_like(x, x.dtype), x.shape
    launch(chained_quantise_rows, (rows,), x, *y[:2], K=width, BLOCK_K=power_of_two(width), num_warps=8)
    return y
# fmt: on
