"""A linear layer for one row, with the operations on either side of it folded in.

All of it is in float32, and only the result is rounded to the activation type.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, wait_for_producer


@triton.jit
def load_rows(
    Weight, Scale, Bias, rows, columns, K: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr, EVICT: tl.constexpr
):
    weight = tl.load(Weight + rows[:, None] * K + columns[None, :], columns[None, :] < K, 0.0, eviction_policy=EVICT)
    scale = tl.load(Scale + rows) if SCALED else 1.0
    bias = tl.load(Bias + rows).to(tl.float32) if BIASED else 0.0
    return weight, scale, bias


# fmt: off
@triton.jit
def chained_matvec(
    X, Norm, Weight, Scale, Bias, Residual, Y,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr,
    NORMED: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr, GATED: tl.constexpr, ADDED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVICT: tl.constexpr, CHAINED: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Eight weights a thread, as for `x`, so that the two meet without passing through shared memory.
    columns = tl.max_contiguous(tl.arange(0, BLOCK_K), 8)
    weight, scale, bias = load_rows(Weight, Scale, Bias, rows, columns, K, SCALED, BIASED, EVICT)
    if GATED:
        up_weight, up_scale, up_bias = load_rows(Weight, Scale, Bias, rows + N, columns, K, SCALED, BIASED, EVICT)
    if NORMED:
        norm = tl.load(Norm + columns, mask=columns < K, other=0.0)

    ready = wait_for_producer(CHAINED)
    outputs = ready + tl.program_id(1) * N + rows
    x = tl.load(X + ready + tl.program_id(1) * K + columns, mask=columns < K, other=0.0).to(tl.float32)
    if ADDED:
        residual = tl.load(Residual + outputs)
    inverse = 1.0
    if NORMED:  # it divides the results, so the products need not wait for it
        inverse = tl.rsqrt(tl.sum(x * x) / K + EPS)
        x *= norm.to(tl.float32)
    y = tl.sum(weight.to(tl.float32) * x[None, :], 1) * (scale * inverse) + bias
    if GATED:
        y *= tl.sigmoid(y) * (tl.sum(up_weight.to(tl.float32) * x[None, :], 1) * (up_scale * inverse) + up_bias)
    if ADDED:
        y += residual.to(tl.float32)
    tl.store(Y + outputs, y.to(Y.dtype.element_ty))
# fmt: on


@triton.jit
def chained_final_norm(
    X, Norm, Position, Y, K: tl.constexpr, EPS: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr
):
    columns = tl.arange(0, BLOCK_K)
    norm = tl.load(Norm + columns, mask=columns < K, other=0.0).to(tl.float32)
    position = tl.load(Position, cache_modifier=".cg")  # nothing but this kernel writes it during a step
    ready = wait_for_producer(CHAINED)
    x = tl.load(X + ready + columns, mask=columns < K, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / K + EPS) * norm
    tl.store(Y + ready + columns, y.to(Y.dtype.element_ty), mask=columns < K)
    tl.store(Position + ready, position + 1)


EVICT = ""


def tile(block_k: int, matrices: int, weight_bytes: int) -> tuple[int, int]:
    """Rows and warps for each program. A fixed rule, as autotuning would be paid by every cold worker.

    One warp needs no barrier, so it takes up to 1,024 columns alone. A thread holds at most 256 bytes of weights.
    """
    warps = min(8, max(1, block_k // 1024) * (matrices if block_k > 1024 else 1))
    rows = 2 if matrices * block_k == 2048 else 4
    return max(1, min(rows, 256 * 32 * warps // (matrices * block_k * weight_bytes))), warps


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
) -> Tensor:
    matrices = 2 if gated else 1
    outputs, inputs = weight.shape[0] // matrices, weight.shape[1]
    block_k = power_of_two(inputs)
    rows, warps = tile(block_k, matrices, weight.element_size())
    rows = math.gcd(rows, outputs)
    y = x.new_empty(x.shape[0], outputs)
    launch(
        chained_matvec,
        (outputs // rows, x.shape[0]),
        *(x if tensor is None else tensor for tensor in (x, norm, weight, scale, bias, residual, y)),
        N=outputs,
        K=inputs,
        EPS=eps,
        NORMED=norm is not None,
        SCALED=scale is not None,
        BIASED=bias is not None,
        GATED=gated,
        ADDED=residual is not None,
        BLOCK_N=rows,
        BLOCK_K=block_k,
        EVICT=EVICT,
        num_warps=warps,
    )
    return y


def final_norm(x: Tensor, weight: Tensor, eps: float, position: Tensor) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[1]
    launch(chained_final_norm, (1,), x, weight, position, y, K=width, EPS=eps, BLOCK_K=power_of_two(width))
    return y
