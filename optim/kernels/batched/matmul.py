"""A linear layer for many rows, and the residual add and norm that follow one.

Each sum runs over K in one order, whatever the tile. Where K is split between programs, the split follows from the
weight's shape alone, and the next kernel adds the parts. Sizes are arguments, so that a cold worker compiles little.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, wait_for_producer

PROGRAMS = 128
"""K is split until one tile of rows keeps about this many multiprocessors busy."""
PREFETCHED = 4 * 2**20
"""A weight of up to this many values is fetched while the kernel ahead still runs. With a larger one, that loses."""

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
def sum_parts(Parts, inside, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    total = tl.load(Parts, inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(Parts + split * WIDTH, inside, 0.0)
    return total


# fmt: off
@triton.jit(do_not_specialize=["count", "ahead"])
def chained_matmul(
    X, Weight, Scale, Bias, Y, count, ahead, n, k, span, width,
    SCALED: tl.constexpr, BIASED: tl.constexpr, GATED: tl.constexpr, EVEN: tl.constexpr, PTX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    # The weights are the left operand: the matrix units want 64 rows of that one, and can take it from registers.
    tile, split = tl.program_id(1), tl.program_id(2)
    outputs = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.minimum(outputs, n - 1)
    if GATED:  # each gate beside the output that it gates
        columns = columns // 2 + columns % 2 * width
    Weights = Weight + columns.to(tl.int64)[:, None] * k + split * span
    if PTX:
        LINE: tl.constexpr = 1024 // Weight.dtype.element_ty.primitive_bitwidth
        if (tl.program_id(0) == 0) & (ahead != 0):
            for start in range(0, tl.minimum(span, 16 * LINE), 2 * LINE):
                prefetch(Weights + tl.minimum(start + tl.arange(0, 2) * LINE, span - 1)[None, :])
    scale = tl.load(Scale + columns)[:, None] if SCALED else 1.0
    bias = tl.load(Bias + columns, split == 0, 0.0).to(tl.float32)[:, None] if BIASED else 0.0

    rows = wait_for_producer(CHAINED) + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    Inputs = X + tl.minimum(rows, count - 1)[None, :] * k + split * span
    y = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, span, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        if EVEN:
            weight, x = tl.load(Weights + inner[None, :]), tl.load(Inputs + inner[:, None])
        else:
            weight = tl.load(Weights + inner[None, :], inner[None, :] < span, 0.0)
            x = tl.load(Inputs + inner[:, None], inner[:, None] < span, 0.0)
        if SCALED and x.dtype == tl.bfloat16:
            weight = to_bfloat16(weight)
        y = tl.dot(weight.to(x.dtype), x, y, input_precision="ieee")
        if SCALED and PTX:
            # Using the sum makes the loop wait for it. Otherwise Triton overwrites the registers that hold the widened
            # weights while the matrix units may still be reading them, which now and then gives a NaN.
            y = tl.inline_asm_elementwise("", "=f,0", [y], tl.float32, False, 1)
    y = tl.trans(y * scale + bias)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N // 2, 2)))
        halves = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        inside = (rows[:, None] < count) & (halves < width)
        tl.store(Y + rows[:, None] * width + halves, gate * tl.sigmoid(gate) * up, inside)
    else:
        inside = (rows[:, None] < count) & (outputs[None, :] < n)
        tl.store(Y + rows[:, None] * width + split * n + outputs[None, :], y, inside)


@triton.jit
def chained_add_norm_rows(
    Residual, Parts, Weight, Total, Y,
    K: tl.constexpr, SPLITS: tl.constexpr, EPS: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    columns = tl.arange(0, BLOCK_K)
    inside = columns < K
    weight = tl.load(Weight + columns, inside, 0.0).to(tl.float32)
    row = wait_for_producer(CHAINED) + tl.program_id(0)
    x = tl.load(Residual + row * K + columns, inside, 0.0).to(tl.float32)
    if SPLITS > 0:
        x += sum_parts(Parts + row * SPLITS * K + columns, inside, K, SPLITS)
        tl.store(Total + row * K + columns, x, inside)
    tl.store(Y + row * K + columns, x * tl.rsqrt(tl.sum(x * x) / K + EPS) * weight, inside)


def splits_of(outputs: int, inputs: int) -> int:
    splits = 1
    while 2 * splits * outputs <= 64 * PROGRAMS and inputs % (256 * splits) == 0:
        splits *= 2
    return splits


def tile(rows: int, span: int, x: Tensor, weight: Tensor) -> tuple[int, int, int, int, int]:
    """Rows, outputs, inputs, warps and stages. A fixed rule, as autotuning would be paid by every cold worker.

    No tile needs 100 KB of shared memory.
    """
    if x.element_size() == 4:
        return 16, 64, 32, 4, 2
    if rows > 256 and weight.numel() >= 12 * 2**20:
        return 128, 128, 64, 8, 5 - weight.element_size()
    if rows > 64 and rows != 192:
        return 128, 64, 64, 4, 4
    return min(64, max(16, power_of_two(rows))), 64, 64 if span % 128 else 128, 4, 3 if rows > 32 else 4


def matmul(
    x: Tensor, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None,
    *, gated: bool = False, parts: bool = False,
) -> Tensor:
    rows, (outputs, inputs) = len(x), weight.shape
    splits = splits_of(outputs, inputs) if parts else 1
    y = x.new_empty(rows, splits, outputs, dtype=torch.float32) if parts else x.new_empty(rows, outputs >> gated)
    block_m, block_n, block_k, warps, stages = tile(rows, inputs // splits, x, weight)
    launch(
        chained_matmul, (-(-rows // block_m), -(-outputs // block_n), splits),
        x, weight, *(x if part is None else part for part in (scale, bias)), y,
        rows, int(weight.numel() <= PREFETCHED), outputs, inputs, inputs // splits, y.stride(0),
        SCALED=scale is not None, BIASED=bias is not None, GATED=gated, EVEN=inputs // splits % block_k == 0,
        PTX=x.is_cuda, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=stages,
        enable_fp_fusion=False,  # or the compiler might contract a product and a sum under one tile and not another
    )
    return y


def add_norm(parts: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    (rows, width), y = residual.shape, torch.empty_like(residual, dtype=weight.dtype)
    total = residual if parts is None else torch.empty_like(residual)
    launch(
        chained_add_norm_rows, (rows,), residual, residual if parts is None else parts, weight, total, y,
        K=width, SPLITS=0 if parts is None else parts.shape[1], EPS=eps, BLOCK_K=power_of_two(width), num_warps=8,
    )
    return y, total
# fmt: on
