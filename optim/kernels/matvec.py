"""A linear layer for one row, with the operations on either side of it folded in.

Values are rounded to the activation type wherever the plain layer rounds them.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, wait_for_producer

PROGRAM_BYTES = 32768
"""The weights that four warps hold in registers while they wait."""


@triton.jit
def normalise(x, weight, WIDTH: tl.constexpr, EPS: tl.constexpr):
    wide = x.to(tl.float32)
    unit = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS)).to(x.dtype)
    return (unit.to(tl.float32) * weight.to(tl.float32)).to(x.dtype)


@triton.jit
def load_rows(Weight, Scale, Bias, rows, columns, K: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr):
    weight = tl.load(Weight + rows[:, None] * K + columns[None, :], mask=columns[None, :] < K, other=0.0)
    scale = tl.load(Scale + rows) if SCALED else 1.0
    bias = tl.load(Bias + rows).to(tl.float32) if BIASED else 0.0
    return weight, scale, bias


@triton.jit
def project(x, weight, scale, bias):
    product = tl.sum(weight.to(tl.float32) * x.to(tl.float32)[None, :], 1)
    return (product * scale + bias).to(x.dtype).to(tl.float32)


@triton.jit
def chained_matvec(
    X,
    Norm,
    Weight,
    Scale,
    Bias,
    Residual,
    Y,
    N: tl.constexpr,
    K: tl.constexpr,
    EPS: tl.constexpr,
    NORMED: tl.constexpr,
    SCALED: tl.constexpr,
    BIASED: tl.constexpr,
    GATED: tl.constexpr,
    ADDED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.arange(0, BLOCK_K)
    weight, scale, bias = load_rows(Weight, Scale, Bias, rows, columns, K, SCALED, BIASED)
    if GATED:
        up_weight, up_scale, up_bias = load_rows(Weight, Scale, Bias, rows + N, columns, K, SCALED, BIASED)
    if NORMED:
        norm = tl.load(Norm + columns, mask=columns < K, other=0.0)

    ready = wait_for_producer(CHAINED)
    outputs = ready + tl.program_id(1) * N + rows
    x = tl.load(X + ready + tl.program_id(1) * K + columns, mask=columns < K, other=0.0)
    if ADDED:
        residual = tl.load(Residual + outputs)
    if NORMED:
        x = normalise(x, norm, K, EPS)
    y = project(x, weight, scale, bias)
    if GATED:
        y = (y * tl.sigmoid(y)).to(x.dtype).to(tl.float32) * project(x, up_weight, up_scale, up_bias)
    if ADDED:
        y += residual.to(tl.float32)
    tl.store(Y + outputs, y.to(x.dtype))


@triton.jit
def chained_final_norm(
    X, Norm, Position, Y, K: tl.constexpr, EPS: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr
):
    columns = tl.arange(0, BLOCK_K)
    norm = tl.load(Norm + columns, mask=columns < K, other=0.0)
    ready = wait_for_producer(CHAINED)
    x = tl.load(X + ready + columns, mask=columns < K, other=0.0)
    tl.store(Y + ready + columns, normalise(x, norm, K, EPS), mask=columns < K)
    tl.store(Position + ready, tl.load(Position + ready) + 1)


def tile(outputs: int, block_k: int, matrices: int, weight_bytes: int) -> tuple[int, int]:
    """Rows and warps for each program. A fixed rule, as autotuning would be paid by every cold worker."""
    row_bytes = matrices * block_k * weight_bytes
    rows = max(1, min(8 if matrices * block_k <= 1024 else 4, PROGRAM_BYTES // row_bytes))
    return math.gcd(rows, outputs), 4 if row_bytes <= PROGRAM_BYTES else 8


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
    block_n, warps = tile(outputs, block_k, matrices, weight.element_size())
    y = x.new_empty(x.shape[0], outputs)
    launch(
        chained_matvec,
        (outputs // block_n, x.shape[0]),
        *(x if tensor is None else tensor for tensor in (x, norm, weight, scale, bias, residual, y)),
        N=outputs,
        K=inputs,
        EPS=eps,
        NORMED=norm is not None,
        SCALED=scale is not None,
        BIASED=bias is not None,
        GATED=gated,
        ADDED=residual is not None,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=warps,
    )
    return y


def final_norm(x: Tensor, weight: Tensor, eps: float, position: Tensor) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[1]
    launch(chained_final_norm, (1,), x, weight, position, y, K=width, EPS=eps, BLOCK_K=power_of_two(width))
    return y
