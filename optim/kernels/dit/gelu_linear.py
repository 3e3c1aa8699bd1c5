"""An FP8 product that ends with its GELU and quantises the result, which then crosses memory once, in 8 bits."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.hardware import shared_bytes
from optim.kernels.dit.reference import GELU_LINEAR_SHARED_BYTES, Rows
from optim.kernels.launch import launch, wait_for_producer

PROGRAMS = 132
"""One for each of an H100's multiprocessors. Each takes tile after tile, and loads the next while it ends the last."""


# fmt: off
@triton.jit(do_not_specialize=["tokens"])
def chained_gelu_linear(
    x, row_scale, weight, scale, bias, bounds, out, out_scale, tokens,
    N: tl.constexpr, K: tl.constexpr, PROGRAMS: tl.constexpr, PTX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    factor, longest, largest = tl.load(scale), tl.load(bounds), tl.load(bounds + 1) / 448.0
    zero, down = wait_for_producer(CHAINED), tl.cdiv(tokens, BLOCK_M)
    for tile in tl.range(tl.program_id(0), down * tl.cdiv(N, BLOCK_N), PROGRAMS, flatten=True):
        rows = zero + tile % down * BLOCK_M + tl.arange(0, BLOCK_M)
        columns = tile // down * BLOCK_N + tl.arange(0, BLOCK_N)
        read, outputs = tl.minimum(rows, tokens - 1), columns if N % BLOCK_N == 0 else tl.minimum(columns, N - 1)
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            inputs = tl.load(x + read[:, None] * K + inner[None, :])
            y = tl.dot(inputs, tl.load(weight + outputs[None, :] * K + inner[:, None]), y)
        own = tl.load(row_scale + read)
        y = y * (own * factor)[:, None] + tl.load(bias + outputs).to(tl.float32)[None, :]
        inside = y * (0.7978845608 + 0.0356774081 * y * y)
        if PTX:
            tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inside], tl.float32, True, 1)
        else:
            tanh = 2 * tl.sigmoid(2 * inside) - 1
        bound = own * longest + largest
        half = y * (0.5 / bound)[:, None]
        kept = (rows[:, None] < tokens) & (columns[None, :] < N)
        tl.store(out + rows[:, None] * N + columns[None, :], (half * tanh + half).to(tl.float8e4nv), kept)
        tl.store(out_scale + rows, bound, (rows < tokens) & (tile < down))


def gelu_linear(rows: Rows, weight: Tensor, scale: Tensor, bias: Tensor, bounds: Tensor) -> Rows:
    (x, row_scale), (outputs, inputs) = rows, map(int, weight.shape)
    out, out_scale = x.new_empty(x.shape[0], outputs), torch.empty_like(row_scale)
    wide = shared_bytes(x.device) >= GELU_LINEAR_SHARED_BYTES
    launch(
        chained_gelu_linear, (PROGRAMS,), x, row_scale, weight, scale, bias, bounds, out, out_scale, x.shape[0],
        N=outputs, K=inputs, PROGRAMS=PROGRAMS, PTX=x.is_cuda,
        BLOCK_M=128, BLOCK_N=256 if wide else 64, BLOCK_K=min(128, inputs & -inputs), num_warps=8, num_stages=3,
    )
    return out, out_scale
# fmt: on
