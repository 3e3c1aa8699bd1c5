"""A causal codec for chunks of many streams.

Each chunk's past is copied in ahead of it, so that a convolution is a plain product.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.batched import Chunks
from optim.kernels.batched.reference import activate
from optim.kernels.codec.gpu import squared_sine
from optim.kernels.launch import launch, power_of_two, wait_for_producer


# fmt: off
@triton.jit(do_not_specialize=["offset", "rate", "reach"])
def chained_carry(
    X, Number, Length, State, offset, rate, reach, width,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, CHAINED: tl.constexpr,
):
    frame = wait_for_producer(CHAINED) + tl.program_id(0)
    length = tl.load(Length + frame).to(tl.int32) * rate
    if length > 0:
        times, channels = tl.arange(0, BLOCK_T)[:, None], tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        Past = tl.multiple_of(tl.load(State + frame).to(X.dtype), 16) + offset * 16 + times * width + channels
        Gap = X + (frame * rate + tl.load(Number + frame) * reach + times) * width + channels
        inside, stays = (times < reach) & (channels < width), times + length < reach
        past, later = tl.load(Past, inside), length * width
        latest = tl.where(stays, tl.load(Past + later, inside & stays), tl.load(Gap + later, inside & ~stays))
        tl.debug_barrier()
        tl.store(Gap, past, inside)
        tl.store(Past, latest, inside)


@triton.jit(do_not_specialize=["length", "rate", "taps", "dilation", "gap"])
def chained_convolve_chunks(
    X, Number, Weight, Scale, Bias, Residual, Snake, Plain, Active, length, rate, taps, dilation, gap, N, C, width,
    EVEN: tl.constexpr, ADDED: tl.constexpr, PLAIN: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    tiles, slices = tl.cdiv(N, BLOCK_N), tl.cdiv(C, BLOCK_K)
    first, tile = wait_for_producer(CHAINED) + tl.program_id(0) // tiles * BLOCK_T, tl.program_id(0) % tiles
    if tl.load(Number + first // rate) >= 0:
        times, columns = first + tl.arange(0, BLOCK_T), tile * BLOCK_N + tl.arange(0, BLOCK_N)
        number = tl.load(Number + times // rate, times < length, -1).to(tl.int32)
        starts = tl.where(number >= 0, times + number * (taps - 1) * dilation, 0)
        Rows, Filters = X + starts[:, None] * C, Weight + tl.minimum(columns, N - 1)[None, :] * (taps * C)
        y, inverse = tl.zeros((BLOCK_T, BLOCK_N), tl.float32), tl.cdiv(2**24, slices)
        for step in range(taps * slices):
            tap = step * inverse >> 24  # `step // slices`, without a division in the loop
            channels = (step - tap * slices) * BLOCK_K + tl.arange(0, BLOCK_K)
            if EVEN:
                x = tl.load(Rows + (tap * dilation * C + channels)[None, :])
                weight = tl.load(Filters + (tap * C + channels)[:, None])
            else:
                x = tl.load(Rows + (tap * dilation * C + channels)[None, :], channels[None, :] < C, 0.0)
                weight = tl.load(Filters + (tap * C + channels)[:, None], channels[:, None] < C, 0.0)
            y = tl.dot(x, weight, y, input_precision="ieee")

        y = y * tl.load(Scale + columns, columns < N)[None, :] + tl.load(Bias + columns, columns < N)[None, :]
        at, inside = times[:, None] * N + columns[None, :], (number[:, None] >= 0) & (columns[None, :] < N)
        if ADDED:
            y += tl.load(Residual + at, inside, 0.0)
        if PLAIN:
            tl.store(Plain + at, y, inside)
        if ACTIVATION == "swiglu":
            gate, up = tl.split(tl.reshape(y, (BLOCK_T, BLOCK_N // 2, 2)))
            halves = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
            wanted = (number[:, None] >= 0) & (halves < width)
            tl.store(Active + times[:, None] * width + halves, gate * tl.sigmoid(gate) * up, wanted)
        elif ACTIVATION is not None:
            if ACTIVATION == "gelu":
                y *= 0.5 + 0.5 * tl.erf(y * 0.7071067812)
            if ACTIVATION == "snake":
                frequency, gain = tl.load(Snake + columns, columns < N), tl.load(Snake + N + columns, columns < N)
                y += squared_sine(y * frequency[None, :]) * gain[None, :]
            tl.store(Active + at + (number[:, None] + 1) * gap * width, y, inside)


@triton.jit(do_not_specialize=["rate"])
def chained_depthwise_norm(
    X, Number, Taps, Bias, Weight, Shift, Y, rate,
    C: tl.constexpr, TAPS: tl.constexpr, EPS: tl.constexpr, BLOCK_C: tl.constexpr, CHAINED: tl.constexpr,
):
    time, channels = wait_for_producer(CHAINED) + tl.program_id(0), tl.arange(0, BLOCK_C)
    number, inside = tl.load(Number + time // rate), channels < C
    if number >= 0:
        y = tl.load(Bias + channels, inside, 0.0)
        for tap in tl.static_range(TAPS):
            x = tl.load(X + (time + number * (TAPS - 1) + tap) * C + channels, inside, 0.0)
            y += x.to(tl.float32) * tl.load(Taps + tap * C + channels, inside, 0.0)
        y = tl.where(inside, y - tl.sum(y) / C, 0.0)
        y *= tl.rsqrt(tl.sum(y * y) / C + EPS) * tl.load(Weight + channels, inside, 0.0)
        tl.store(Y + time * C + channels, y + tl.load(Shift + channels, inside, 0.0), inside)


@triton.jit
def chained_attend_chunks(
    QKV, Number, Age, Cos, Sin, Y,
    WIDTH: tl.constexpr, D: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    frame, head = wait_for_producer(CHAINED) + tl.program_id(0), tl.program_id(1) * D
    number = tl.load(Number + frame)
    if number >= 0:
        slots, channels = tl.arange(0, BLOCK_W), tl.arange(0, BLOCK_D)[None, :]
        seen = (slots < WINDOW) & (tl.load(Age + frame) + slots >= WINDOW - 1)
        inside, first_half = seen[:, None] & (channels < D), channels < D // 2
        Oldest = QKV + (frame + number * (WINDOW - 1)) * 3 * WIDTH + head
        Rows, Query = Oldest + slots[:, None] * 3 * WIDTH + channels, Oldest + (WINDOW - 1) * 3 * WIDTH + channels
        keys, values = tl.load(Rows + WIDTH, inside, 0.0), tl.load(Rows + 2 * WIDTH, inside, 0.0)
        # Turning the query back is the same as turning each key forward.
        paired = tl.load(Query + tl.where(first_half, D // 2, -(D // 2)), channels < D, 0.0).to(tl.float32)
        query = tl.load(Query, channels < D, 0.0) * tl.load(Cos + slots[:, None] * D + channels, inside, 0.0)
        query += tl.where(first_half, paired, -paired) * tl.load(Sin + slots[:, None] * D + channels, inside, 0.0)
        scores = tl.where(seen, tl.sum(query * keys, 1) * D**-0.5, float("-inf"))
        weights = tl.exp(scores - tl.max(scores))
        mixed = tl.sum(values * weights[:, None], 0, keep_dims=True) / tl.sum(weights)
        tl.store(Y + frame * WIDTH + head + channels, mixed, channels < D)


def carry(x: Tensor, chunks: Chunks, offset: int, reach: int) -> None:
    frames, width = len(chunks.number), x.shape[1]
    block_t = 8 if reach <= 8 else max(64, power_of_two(reach))
    launch(
        chained_carry, (frames, -(-width // 128)), x, chunks.number, chunks.length, chunks.state,
        offset // 16, len(x) // frames - reach, reach, width, BLOCK_T=block_t, BLOCK_C=128, num_warps=4,
    )


def tile(rate: int, weight: Tensor) -> tuple[int, int, int, int, int]:
    """Rows, outputs, inputs, warps and stages, from the layer alone. No tile needs 100 KB of shared memory."""
    outputs, taps, inputs = weight.shape
    if weight.element_size() == 4:
        return 32, 32, 16, 4, 2
    if inputs % 64:
        return 256 if taps > 1 else 128, 16 if outputs <= 16 else 32, 32, 4, 4
    if rate * taps <= 4:
        return 64, 64, 64, 4, 5
    return (128, 128, 64, 8, 3) if taps > 2 and rate > 4 and outputs % 128 == 0 else (128, 64, 64, 4, 3)


def convolve(
    x: Tensor, chunks: Chunks, weight: Tensor, scale: Tensor, bias: Tensor, *, reach: int = 0, stride: int = 1,
    residual: Tensor | None = None, plain: bool = False, activation: str | None = None, snake: Tensor | None = None,
    gap: int = 0, fused: bool = True,
) -> tuple[Tensor, Tensor]:
    frames, (outputs, taps, inputs) = len(chunks.number), weight.shape
    length, width = len(x) - frames * reach, outputs // stride >> (activation == "swiglu")
    active = x.new_empty(length * stride + frames * gap if activation else 0, width)
    if not fused:
        y = convolve(x, chunks, weight, scale, bias, reach=reach, plain=True)[0]
        y = y if residual is None else y + residual
        if activation:  # padding goes to the far end, where no chunk is
            skipped = torch.where(chunks.number < 0, frames, chunks.number + 1)[:, None] * gap
            rows = torch.arange(length * stride, device=x.device).view(frames, -1) + skipped
            active[rows.flatten()] = activate(y, activation, snake).view(-1, width).to(x.dtype)
        return y.view(-1, outputs // stride), active
    y = scale.new_empty(length * stride if plain else 0, outputs // stride)
    block_t, block_n, block_k, warps, stages = tile(length // frames, weight)
    launch(
        chained_convolve_chunks, (-(-length // block_t) * -(-outputs // block_n),),
        x, chunks.number, weight, scale, bias, *(bias if part is None else part for part in (residual, snake)),
        y if plain else bias, active if activation else x,
        length, length // frames, taps, reach // max(1, taps - 1), gap, outputs, inputs, width,
        EVEN=inputs % block_k == 0, ADDED=residual is not None, PLAIN=plain, ACTIVATION=activation,
        BLOCK_T=block_t, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=stages,
    )
    return y, active


def depthwise_norm(
    x: Tensor, chunks: Chunks, taps: Tensor, bias: Tensor, weight: Tensor, shift: Tensor, eps: float
) -> Tensor:
    frames, width = len(chunks.number), x.shape[1]
    y = x.new_empty(len(x) - frames * (len(taps) - 1), width)
    launch(
        chained_depthwise_norm, (len(y),), x, chunks.number, taps, bias, weight, shift, y, len(y) // frames,
        C=width, TAPS=len(taps), EPS=eps, BLOCK_C=power_of_two(width),
    )
    return y


def attend_window(qkv: Tensor, chunks: Chunks, cos: Tensor, sin: Tensor) -> Tensor:
    (window, size), width = cos.shape, qkv.shape[1] // 3
    y = qkv.new_empty(len(chunks.number), width)
    launch(
        chained_attend_chunks, (len(y), width // size), qkv, chunks.number, chunks.age, cos, sin, y,
        WIDTH=width, D=size, WINDOW=window, BLOCK_W=power_of_two(window), BLOCK_D=power_of_two(size), num_warps=4,
    )
    return y
# fmt: on
