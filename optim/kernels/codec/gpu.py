"""The Triton twin of each function in `reference`. Products are TF32, as cuDNN's convolutions are.

Sizes and the choice of activation are arguments, not constants, so that a whole codec needs only a handful of
compiled kernels: a cold worker loads each of them.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.codec.reference import Convolved
from optim.kernels.launch import launch, power_of_two, wait_for_producer

ACTIVATIONS = (None, "gelu", "snake", "swiglu")


@triton.jit
def rows_of(X, Past, times, reach, width):
    return tl.where(times < 0, Past + (times + reach) * width, X + times * width)


@triton.jit
def nearest_tf32(x):
    # The matrix units would cut the low bits off, and always towards zero.
    return tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)


@triton.jit
def squared_sine(x):
    # It repeats every pi, and within half of that a short series is exact. `tl.sin` is many times the code.
    u = x * 0.3183098862
    u -= tl.floor(u + 0.5)
    v = u * u
    sine = u * (3.141592654 + v * (-5.16771278 + v * (2.55016404 + v * (-0.59926453 + v * (0.08214589 - v * 0.007)))))
    return sine * sine


# fmt: off
@triton.jit(do_not_specialize=["length", "reach", "taps", "input_units", "output_units", "added", "activation"])
def chained_convolve(
    X, Past, Weight, Bias, Residual, Snake, Plain, Active,
    length, reach, taps, input_units, output_units, added, activation,
    INPUT_UNIT: tl.constexpr, OUTPUT_UNIT: tl.constexpr, EPS: tl.constexpr, GATED: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    inputs, outputs = input_units * INPUT_UNIT, output_units * OUTPUT_UNIT  # so that alignment is known
    times = wait_for_producer(CHAINED) + tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    slices, dilation = tl.cdiv(inputs, BLOCK_K), reach // tl.maximum(taps - 1, 1)
    y, squares = tl.zeros((BLOCK_T, BLOCK_N), tl.float32), tl.zeros((BLOCK_T, BLOCK_K), tl.float32)
    for step in range(taps * slices):
        tap = step // slices
        channels = (step - tap * slices) * BLOCK_K + tl.arange(0, BLOCK_K)
        Rows = rows_of(X, Past, tl.minimum(times, length - 1) - reach + tap * dilation, reach, inputs)
        Filters = Weight + (tl.minimum(columns, outputs - 1) * taps + tap) * inputs
        x = tl.load(Rows[:, None] + channels[None, :], channels[None, :] < inputs, 0.0)
        y = tl.dot(x, tl.load(Filters[None, :] + channels[:, None], channels[:, None] < inputs, 0.0), y)
        if EPS is not None:
            squares += x * x
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(squares, 1) / inputs + EPS)[:, None]

    at, inside = times[:, None] * outputs + columns[None, :], (times[:, None] < length) & (columns[None, :] < outputs)
    y += tl.load(Bias + columns, columns < outputs)[None, :] + tl.load(Residual + at, inside & (added != 0), 0.0)
    tl.store(Plain + at, y, inside)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (BLOCK_T, BLOCK_N // 2, 2)))
        halves = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        wanted = (times[:, None] < length) & (halves < outputs // 2)
        tl.store(Active + times[:, None] * (outputs // 2) + halves, nearest_tf32(gate * tl.sigmoid(gate) * up), wanted)
    elif activation == 1:
        tl.store(Active + at, nearest_tf32(y * (0.5 + 0.5 * tl.erf(y * 0.7071067812))), inside)
    elif activation == 2:
        frequency = tl.load(Snake + columns, columns < outputs)
        gain = tl.load(Snake + outputs + columns, columns < outputs)
        tl.store(Active + at, nearest_tf32(y + squared_sine(y * frequency[None, :]) * gain[None, :]), inside)


@triton.jit
def chained_attend_window(
    QKV, Past, Frame, Cos, Sin, Y,
    WIDTH: tl.constexpr, D: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    slots, channels = tl.arange(0, BLOCK_W), tl.arange(0, BLOCK_D)[None, :]
    inside = (slots[:, None] < WINDOW) & (channels < D)
    cos = tl.load(Cos + slots[:, None] * D + channels, inside, 0.0)
    sin = tl.load(Sin + slots[:, None] * D + channels, inside, 0.0)
    ready = wait_for_producer(CHAINED)
    time, head = ready + tl.program_id(0), tl.program_id(1) * D
    times = time + slots - (WINDOW - 1)
    Rows = rows_of(QKV, Past, times, WINDOW - 1, 3 * WIDTH)[:, None] + head + channels
    keys, values = tl.load(Rows + WIDTH, inside, 0.0), tl.load(Rows + 2 * WIDTH, inside, 0.0)
    # Turning the query back is the same as turning each key forward.
    Query, first_half = QKV + time * 3 * WIDTH + head, channels < D // 2
    paired = tl.load(Query + channels + tl.where(first_half, D // 2, -(D // 2)), channels < D, 0.0)
    query = tl.load(Query + channels, channels < D, 0.0) * cos + tl.where(first_half, paired, -paired) * sin
    seen = (slots < WINDOW) & (tl.load(Frame + ready) + times >= 0)
    scores = tl.where(seen, tl.sum(query * keys, 1) * D**-0.5, float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    mixed = tl.sum(values * weights[:, None], 0, keep_dims=True) / tl.sum(weights)
    tl.store(Y + time * WIDTH + head + channels, nearest_tf32(mixed), channels < D)


def tile(length: int, outputs: int) -> dict[str, int]:
    """The largest tile that still gives most multiprocessors one. No tile needs 100 KB of shared memory."""
    if length * outputs >= 128 * 64 * 128:
        return {"BLOCK_T": 128, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}
    if length > 32:
        return {"BLOCK_T": 64, "BLOCK_N": 32, "BLOCK_K": 64, "num_warps": 4, "num_stages": 4}
    return {"BLOCK_T": 16, "BLOCK_N": 8, "BLOCK_K": 128, "num_warps": 1, "num_stages": 6}


def convolve(
    x: Tensor, past: Tensor, weight: Tensor, bias: Tensor, *, eps: float | None = None,
    residual: Tensor | None = None, activation: str | None = None, snake: Tensor | None = None,
) -> Convolved:
    length, (outputs, taps, inputs), gated = len(x), weight.shape, activation == "swiglu"
    plain = x.new_empty(length, outputs)
    active = plain if activation is None else x.new_empty(length, outputs // 2 if gated else outputs)
    blocks = tile(length if eps is None else 1, outputs)
    input_unit, output_unit = math.gcd(inputs, 16), math.gcd(outputs, 16)
    launch(
        chained_convolve, (-(-length // blocks["BLOCK_T"]), -(-outputs // blocks["BLOCK_N"])),
        x, past if len(past) else x, weight, bias, *(x if part is None else part for part in (residual, snake)),
        plain, active, length, len(past), taps, inputs // input_unit, outputs // output_unit,
        int(residual is not None), ACTIVATIONS.index(activation),
        INPUT_UNIT=input_unit, OUTPUT_UNIT=output_unit, EPS=eps, GATED=gated, **blocks,
    )
    return Convolved(plain, active)


def attend_window(qkv: Tensor, past: Tensor, frame: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (window, size), width = cos.shape, qkv.shape[1] // 3
    y = qkv.new_empty(len(qkv), width)
    launch(
        chained_attend_window, (len(qkv), width // size), qkv, past, frame, cos, sin, y,
        WIDTH=width, D=size, WINDOW=window, BLOCK_W=power_of_two(window), BLOCK_D=power_of_two(size), num_warps=8,
    )
    return y
# fmt: on
