"""A linear layer for one row, with the operations on either side of it folded in.

All of it is in float32, and only the result is rounded to the activation type.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, release_consumer, wait_for_producer


@triton.jit
def load_rows(Weight, Scale, Bias, rows, columns, K: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr):
    # Weights are read once, and would otherwise push the KV cache and all the small tensors out of the L2 cache.
    at = rows[:, None] * K + columns[None, :]
    weight = tl.load(Weight + at, mask=columns[None, :] < K, other=0.0, eviction_policy="evict_first")
    scale = tl.load(Scale + rows) if SCALED else 1.0
    bias = tl.load(Bias + rows).to(tl.float32) if BIASED else 0.0
    return weight, scale, bias


# The GPU's own conversion from integers is slow enough to show. A byte b + 128 under the exponent 0x64 is the
# float16 1152 + b, so this takes four at a time with two shuffles and two subtractions.
@triton.jit
def widen(weight, PACKED: tl.constexpr):
    if PACKED:
        weight = tl.inline_asm_elementwise(
            """{ .reg .b32 bytes, offset; xor.b32 bytes, $2, 0x80808080; mov.b32 offset, 0x64806480;
            prmt.b32 $0, bytes, 0x64646464, 0x4140; prmt.b32 $1, bytes, 0x64646464, 0x4342;
            sub.f16x2 $0, $0, offset; sub.f16x2 $1, $1, offset; }""",
            "=r,=r,r", [weight], tl.float16, True, 4,
        )  # fmt: skip
    return weight.to(tl.float32)


# fmt: off
@triton.jit
def chained_matvec(
    X, Norm, Weight, Scale, Bias, Residual, Columns, Y,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr,
    NORMED: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr, GATED: tl.constexpr, ADDED: tl.constexpr,
    BALANCED: tl.constexpr, PACKED: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    if (N + N * GATED) * K >= 2**31:
        rows = rows.to(tl.int64)
    # Eight weights a thread, as for `x`, so that the two meet without passing through shared memory.
    columns = tl.max_contiguous(tl.arange(0, BLOCK_K), 8)
    weight, scale, bias = load_rows(Weight, Scale, Bias, rows, columns, K, SCALED, BIASED)
    if GATED:
        up_weight, up_scale, up_bias = load_rows(Weight, Scale, Bias, rows + N, columns, K, SCALED, BIASED)
    if NORMED:
        norm = tl.load(Norm + columns, mask=columns < K, other=0.0)
    if BALANCED:
        balance = tl.load(Columns + columns, mask=columns < K, other=0.0)

    ready = wait_for_producer(CHAINED)
    outputs = ready + tl.program_id(1) * N + rows
    x = tl.load(X + ready + tl.program_id(1) * K + columns, mask=columns < K, other=0.0).to(tl.float32)
    if ADDED:
        residual = tl.load(Residual + outputs)
    inverse = 1.0
    if NORMED:  # it divides the results, so the products need not wait for it
        inverse = tl.rsqrt(tl.sum(x * x) / K + EPS)
        x *= norm.to(tl.float32)
    if BALANCED:
        x *= balance
    y = tl.sum(widen(weight, PACKED) * x[None, :], 1) * (scale * inverse) + bias
    if GATED:
        y *= tl.sigmoid(y) * (tl.sum(widen(up_weight, PACKED) * x[None, :], 1) * (up_scale * inverse) + up_bias)
    if ADDED:
        y += residual.to(tl.float32)
    tl.store(Y + outputs, y.to(Y.dtype.element_ty))
# fmt: on


@triton.jit
def chained_final_norm(
    X, Norm, Position, Y, K: tl.constexpr, EPS: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr
):
    columns = release_consumer(CHAINED) + tl.arange(0, BLOCK_K)
    norm = tl.load(Norm + columns, mask=columns < K, other=0.0).to(tl.float32)
    position = tl.load(Position, cache_modifier=".cg")  # nothing but this kernel writes it during a step
    ready = wait_for_producer(CHAINED)
    x = tl.load(X + ready + columns, mask=columns < K, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / K + EPS) * norm
    tl.store(Y + ready + columns, y.to(Y.dtype.element_ty), mask=columns < K)
    tl.store(Position + ready, position + 1)


def tile(outputs: int, block_k: int, matrices: int, weight_bytes: int) -> tuple[int, int]:
    """Rows and warps for each program. A fixed rule, as autotuning would be paid by every cold worker.

    A warp takes 1,024 columns of one matrix, since every further warp adds a trip through shared memory.
    A thread holds at most 256 bytes of weights while it waits.
    """
    warps = min(8, matrices * max(1, block_k // 1024))
    rows = 2 if block_k == 2048 and outputs <= 2048 else 4
    held = matrices * block_k * weight_bytes // (32 * warps)
    return math.gcd(outputs, rows, max(1, 256 // max(1, held))), warps


def matvec(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
    columns: Tensor | None = None,
) -> Tensor:
    matrices = 2 if gated else 1
    outputs, inputs = weight.shape[0] // matrices, weight.shape[1]
    block_k = power_of_two(inputs)
    rows, warps = tile(outputs, block_k, matrices, weight.element_size())
    y = x.new_empty(x.shape[0], outputs)
    launch(
        chained_matvec,
        (outputs // rows, x.shape[0]),
        *(x if tensor is None else tensor for tensor in (x, norm, weight, scale, bias, residual, columns, y)),
        N=outputs,
        K=inputs,
        EPS=eps,
        NORMED=norm is not None,
        SCALED=scale is not None,
        BIASED=bias is not None,
        GATED=gated,
        ADDED=residual is not None,
        BALANCED=columns is not None,
        PACKED=weight.dtype == torch.int8 and weight.is_cuda,  # the interpreter has no assembly
        BLOCK_N=rows,
        BLOCK_K=block_k,
        num_warps=warps,
    )
    return y


def final_norm(x: Tensor, weight: Tensor, eps: float, position: Tensor) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[1]
    launch(chained_final_norm, (1,), x, weight, position, y, K=width, EPS=eps, BLOCK_K=power_of_two(width))
    return y
