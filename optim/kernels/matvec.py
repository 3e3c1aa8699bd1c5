"""A linear layer for one row, with the operations on either side of it folded in.

Values are rounded to the activation type wherever the plain layer rounds them.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, prefetch, wait_for_producer


@triton.jit
def normalise(x, weight, WIDTH: tl.constexpr, EPS: tl.constexpr):
    wide = x.to(tl.float32)
    unit = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS)).to(x.dtype)
    return (unit.to(tl.float32) * weight.to(tl.float32)).to(x.dtype)


@triton.jit
def load_rows(Weight, Scale, Bias, rows, columns, K: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr):
    weight = tl.load(Weight + rows[:, :, None, None] * K + columns, mask=columns < K, other=0.0)
    scale = tl.load(Scale + rows) if SCALED else 1.0
    bias = tl.load(Bias + rows).to(tl.float32) if BIASED else 0.0
    return weight, scale, bias


@triton.jit
def sum_columns(x):
    return tl.sum(tl.sum(x, 2), 2)


# fmt: off
@triton.jit
def chained_matvec(
    X, Norm, Weight, Scale, Bias, Residual, Y, Ahead,
    N: tl.constexpr, K: tl.constexpr, EPS: tl.constexpr, AHEAD: tl.constexpr,
    NORMED: tl.constexpr, SCALED: tl.constexpr, BIASED: tl.constexpr, GATED: tl.constexpr, ADDED: tl.constexpr,
    ROWS: tl.constexpr, SLICES: tl.constexpr, TEAMS: tl.constexpr, SPAN: tl.constexpr, CHAINED: tl.constexpr,
):
    # A tile is [TEAMS, ROWS, SLICES, SPAN]. Each team of warps has rows of its own, and its own copy of `x` in the
    # same layout as the weights, eight values a thread. So next to nothing passes through shared memory.
    team = tl.arange(0, TEAMS)[:, None]
    rows = (tl.program_id(0) * TEAMS + team) * ROWS + tl.arange(0, ROWS)[None, :]
    columns = tl.arange(0, SLICES)[None, None, :, None] * SPAN + 0 * team[:, :, None, None]
    columns += tl.max_contiguous(tl.arange(0, SPAN), 8)[None, None, None, :]
    weight, scale, bias = load_rows(Weight, Scale, Bias, rows, columns, K, SCALED, BIASED)
    if GATED:
        up_weight, up_scale, up_bias = load_rows(Weight, Scale, Bias, rows + N, columns, K, SCALED, BIASED)
    if NORMED:
        norm = tl.load(Norm + columns, mask=columns < K, other=0.0)

    ready = prefetch(Ahead, tl.program_id(0), N // (ROWS * TEAMS), AHEAD, CHAINED) + wait_for_producer(CHAINED)
    outputs = ready + tl.program_id(1) * N + rows
    x = tl.load(X + ready + tl.program_id(1) * K + columns, mask=columns < K, other=0.0).to(tl.float32)
    if ADDED:
        residual = tl.load(Residual + outputs)
    inverse = 1.0
    if NORMED:  # it divides the results, so the products need not wait for it
        inverse = tl.rsqrt(sum_columns(x * x) / K + EPS)
        x *= norm.to(tl.float32)
    y = sum_columns(weight.to(tl.float32) * x) * (scale * inverse) + bias
    if GATED:
        y *= tl.sigmoid(y) * (sum_columns(up_weight.to(tl.float32) * x) * (up_scale * inverse) + up_bias)
    if ADDED:
        y += residual.to(tl.float32)
    tl.store(Y + outputs, y.to(Y.dtype.element_ty))
# fmt: on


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


def tile(outputs: int, inputs: int, matrices: int) -> tuple[int, int, int]:
    """Rows for each team, teams for each program, and warps for each team."""
    warps = min(8, max(1, power_of_two(inputs) // 1024))
    return (4 if warps != 2 else 2) // matrices, 1, warps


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
    ahead: Tensor | None = None,
) -> Tensor:
    matrices = 2 if gated else 1
    outputs, inputs = weight.shape[0] // matrices, weight.shape[1]
    rows, teams, warps = tile(outputs, inputs, matrices)
    rows, span = math.gcd(rows, outputs), min(256 * warps, power_of_two(inputs))
    teams = math.gcd(teams, outputs // rows)
    y = x.new_empty(x.shape[0], outputs)
    launch(
        chained_matvec,
        (outputs // (rows * teams), x.shape[0]),
        *(x if tensor is None else tensor for tensor in (x, norm, weight, scale, bias, residual, y, ahead)),
        N=outputs,
        K=inputs,
        EPS=eps,
        AHEAD=0 if ahead is None else ahead.nbytes,
        NORMED=norm is not None,
        SCALED=scale is not None,
        BIASED=bias is not None,
        GATED=gated,
        ADDED=residual is not None,
        ROWS=rows,
        SLICES=power_of_two(inputs) // span,
        TEAMS=teams,
        SPAN=span,
        num_warps=teams * warps,
    )
    return y


def final_norm(x: Tensor, weight: Tensor, eps: float, position: Tensor) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[1]
    launch(chained_final_norm, (1,), x, weight, position, y, K=width, EPS=eps, BLOCK_K=power_of_two(width))
    return y
