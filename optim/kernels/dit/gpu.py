"""The Triton twin of each function in `reference`. Most take one token's row in each program.

The number of tokens is never a constant, so a new picture size compiles nothing.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.dit.gelu_linear import gelu_linear as gelu_linear
from optim.kernels.dit.reference import Product, Rows
from optim.kernels.launch import launch, power_of_two, wait_for_producer
from optim.moved import renamed


@triton.jit
def load_finished(raw, scale, bias, row, at, inside, STRIDE: tl.constexpr, SCALED: tl.constexpr):
    wide = tl.load(raw + row * STRIDE + at, inside, 0.0).to(tl.float32)
    if SCALED:
        wide = wide * tl.load(scale + row) + tl.load(bias + at, inside, 0.0).to(tl.float32)
    return wide


@triton.jit
def inverse_scale(out_scale, row, largest):
    scale = tl.maximum(largest, 1e-20) / 448.0
    tl.store(out_scale + row, scale)
    return 1.0 / scale


@triton.jit
def store_row(out, out_scale, row, at, wide, WIDTH: tl.constexpr, QUANTISE: tl.constexpr):
    if QUANTISE:
        wide *= inverse_scale(out_scale, row, tl.max(tl.abs(wide)))
    tl.store(out + row * WIDTH + at, wide.to(out.dtype.element_ty), at < WIDTH)


@triton.jit
def tanh_gelu(x):
    # The tanh form, as x * sigmoid(2u), with log2(e) folded into the constants.
    return x / (1.0 + tl.exp2(x * (-2.3022082 - 0.10294324 * x * x)))


@triton.jit
def rms_normed(wide, weight, at, WIDTH: tl.constexpr, EPS: tl.constexpr):
    return wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + EPS) * tl.load(weight + at, at < WIDTH, 0.0).to(tl.float32)


@triton.jit
def rotated(wide, cos, sin, BLOCK: tl.constexpr):
    a, b = tl.split(tl.reshape(wide, (BLOCK // 2, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (BLOCK,))


@triton.jit
def rotated_rows(wide, cos_sin, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    cos, sin = tl.split(tl.reshape(cos_sin, (1, BLOCK // 2, 2)))
    a, b = tl.split(tl.reshape(wide, (ROWS, BLOCK // 2, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (ROWS, BLOCK))


# fmt: off
@triton.jit
def chained_activate(
    raw, scale, bias, ahead, out, out_scale,
    WIDTH: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, AHEAD: tl.constexpr, AHEAD_BLOCK: tl.constexpr,
    SCALED: tl.constexpr, GELU: tl.constexpr, QUANTISE: tl.constexpr, CHAINED: tl.constexpr,
):
    # Two blocks, because the next power of two above 8,960 would leave nearly half of the lanes idle.
    zero = wait_for_producer(CHAINED)
    row = (tl.program_id(0) + zero).to(tl.int64)
    first, rest = tl.arange(0, FRONT) + zero, FRONT + tl.arange(0, BACK) + zero
    front = load_finished(raw, scale, bias, row, first, first < WIDTH, WIDTH, SCALED)
    back = load_finished(raw, scale, bias, row, rest, rest < WIDTH, WIDTH, SCALED)
    if GELU:
        front, back = tanh_gelu(front), tanh_gelu(back)
    if AHEAD > 0:
        before = tl.arange(0, AHEAD_BLOCK) + zero
        lead = tl.load(ahead + row * AHEAD + before, before < AHEAD, 0.0).to(tl.float32)
    if QUANTISE:
        largest = tl.maximum(tl.max(tl.abs(front)), tl.max(tl.abs(back)))
        if AHEAD > 0:
            largest = tl.maximum(largest, tl.max(tl.abs(lead)))
        inverse = inverse_scale(out_scale, row, largest)
        front, back = front * inverse, back * inverse
        if AHEAD > 0:
            lead *= inverse
    if AHEAD > 0:
        tl.store(out + row * (AHEAD + WIDTH) + before, lead.to(out.dtype.element_ty), before < AHEAD)
    tl.store(out + row * (AHEAD + WIDTH) + AHEAD + first, front.to(out.dtype.element_ty))
    tl.store(out + row * (AHEAD + WIDTH) + AHEAD + rest, back.to(out.dtype.element_ty), rest < WIDTH)


@triton.jit(do_not_specialize=["run"])
def chained_add(
    x, raw, scale, bias, gate, total, run,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SCALED: tl.constexpr, GATED: tl.constexpr, CHAINED: tl.constexpr,
):
    zero = wait_for_producer(CHAINED)
    row, at = (tl.program_id(0) + zero).to(tl.int64), tl.arange(0, BLOCK) + zero
    inside = at < WIDTH
    delta = load_finished(raw, scale, bias, row, at, inside, WIDTH, SCALED)
    if GATED:
        delta *= tl.load(gate + (tl.program_id(0) // run).to(tl.int64) * WIDTH + at, inside, 0.0).to(tl.float32)
    wide = tl.load(x + row * WIDTH + at, inside, 0.0).to(tl.float32) + delta
    tl.store(total + row * WIDTH + at, wide.to(total.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["run"])
def chained_add_norm(
    x, raw, scale, bias, gate, gain, shift, total, out, out_scale, run,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr, GATE_STRIDE: tl.constexpr, STRIDE: tl.constexpr,
    ADD: tl.constexpr, SCALED: tl.constexpr, GATED: tl.constexpr, QUANTISE: tl.constexpr, BY_LENGTH: tl.constexpr,
    CHAINED: tl.constexpr,
):
    zero = wait_for_producer(CHAINED)
    row, at = (tl.program_id(0) + zero).to(tl.int64), tl.arange(0, BLOCK) + zero
    inside, own = at < WIDTH, (tl.program_id(0) // run).to(tl.int64)
    wide = tl.load(x + row * WIDTH + at, inside, 0.0).to(tl.float32)
    if ADD:
        delta = load_finished(raw, scale, bias, row, at, inside, WIDTH, SCALED)
        if GATED:
            delta *= tl.load(gate + own * GATE_STRIDE + at, inside, 0.0).to(tl.float32)
        rounded = (wide + delta).to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + at, rounded, inside)
        wide = rounded.to(tl.float32)
    centred = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    normed = rms_normed(centred, gain + own * STRIDE, at, WIDTH, EPS)
    normed += tl.load(shift + own * STRIDE + at, inside, 0.0).to(tl.float32)
    if QUANTISE and BY_LENGTH:
        normed *= inverse_scale(out_scale, row, tl.sqrt(tl.sum(normed * normed)))
    store_row(out, out_scale, row, at, normed, WIDTH, QUANTISE and not BY_LENGTH)


@triton.jit
def chained_rms_norm(
    raw, scale, bias, weight, out,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr, SCALED: tl.constexpr, CHAINED: tl.constexpr,
):
    zero = wait_for_producer(CHAINED)
    row, at = tl.program_id(0) + zero, tl.arange(0, BLOCK) + zero
    wide = load_finished(raw, scale, bias, row, at, at < WIDTH, WIDTH, SCALED)
    store_row(out, out, row, at, rms_normed(wide, weight, at, WIDTH, EPS), WIDTH, False)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def chained_split_heads(
    raw, scale, bias, q_weight, k_weight, rotary, queries, keys, values, tokens, capacity,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr,
    EPS: tl.constexpr, SCALED: tl.constexpr, CHAINED: tl.constexpr,
):
    zero = wait_for_producer(CHAINED)
    row, at = tl.program_id(0) + zero, tl.arange(0, BLOCK)
    inside, head, within = at < WIDTH, at // SIZE, row * SIZE + at % SIZE
    q = load_finished(raw, scale, bias, row, at, inside, 3 * WIDTH, SCALED)
    k = load_finished(raw, scale, bias, row, WIDTH + at, inside, 3 * WIDTH, SCALED)
    v = load_finished(raw, scale, bias, row, 2 * WIDTH + at, inside, 3 * WIDTH, SCALED)
    cos, sin = tl.split(tl.reshape(tl.load(rotary + within), (BLOCK // 2, 2)))
    q = rotated(rms_normed(q, q_weight, at, WIDTH, EPS), cos, sin, BLOCK)
    k = rotated(rms_normed(k, k_weight, at, WIDTH, EPS), cos, sin, BLOCK)
    tl.store(queries + head * (tokens * SIZE) + within, q.to(queries.dtype.element_ty), inside)
    tl.store(keys + head * (capacity * SIZE) + within, k.to(keys.dtype.element_ty), inside)
    tl.store(values + head * (capacity * SIZE) + within, v.to(values.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens", "start", "length"])
def chained_place_heads(
    raw, scale, bias, weight, rotary, out, tokens, start, length,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_S: tl.constexpr,
    NORMED: tl.constexpr, EPS: tl.constexpr, ROTATE: tl.constexpr, SCALED: tl.constexpr, CHAINED: tl.constexpr,
):
    row = tl.program_id(0) + wait_for_producer(CHAINED)
    head, lane = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_S)[None, :]
    at, inside, token = head * SIZE + lane, (head < HEADS) & (lane < SIZE), start + row % tokens
    wide = load_finished(raw, scale, bias, row.to(tl.int64), at, inside, HEADS * SIZE, SCALED)
    if NORMED == SIZE:
        wide *= tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + EPS)[:, None]
        wide *= tl.load(weight + lane, lane < SIZE, 0.0).to(tl.float32)
    elif NORMED > 0:
        wide *= tl.rsqrt(tl.sum(wide * wide) / NORMED + EPS) * tl.load(weight + at, inside, 0.0).to(tl.float32)
    if ROTATE:
        wide = rotated_rows(wide, tl.load(rotary + token * SIZE + lane, lane < SIZE, 0.0), BLOCK_H, BLOCK_S)
    slot = (row // tokens * length + token).to(tl.int64)
    tl.store(out + slot * (HEADS * SIZE) + at, wide.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def chained_merge_heads(
    parts, log_sums, out, out_scale, tokens,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, KV_SPLITS: tl.constexpr,
    QUANTISE: tl.constexpr, CHAINED: tl.constexpr,
):
    row = tl.program_id(0) + wait_for_producer(CHAINED)
    head, lane = tl.arange(0, BLOCK // SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inside, slot = head < WIDTH // SIZE, head * (KV_SPLITS * tokens) + row
    wide = tl.load(parts + slot * SIZE + lane, inside, 0.0).to(tl.float32)
    if KV_SPLITS > 1:
        seen = tl.load(log_sums + slot, inside, 0.0)
        for split in tl.static_range(1, KV_SPLITS):
            part = tl.load(parts + (slot + split * tokens) * SIZE + lane, inside, 0.0).to(tl.float32)
            own = tl.load(log_sums + slot + split * tokens, inside, 0.0)
            wide += (part - wide) * tl.sigmoid(own - seen)
            seen = tl.maximum(seen, own) + tl.log(1.0 + tl.exp(-tl.abs(own - seen)))
    store_row(out, out_scale, row, head * SIZE + lane, wide, WIDTH, QUANTISE)


@triton.jit(do_not_specialize=["tokens"])
def chained_attend_prompt(
    q, text, prompt_rows, out, tokens,
    HEADS: tl.constexpr, LENGTH: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):
    zero = wait_for_producer(CHAINED)
    rows, head, lane = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None], tl.program_id(0), tl.arange(0, SIZE)
    at, keys = zero + (rows * HEADS + head) * SIZE + lane[None, :], text + zero + head * LENGTH * SIZE + lane[None, :]
    queries, prompt = tl.load(q + at, rows < tokens, 0.0), tl.load(prompt_rows + zero).to(tl.int32)
    distinct = tl.minimum(prompt + 1, LENGTH)
    peak, total = tl.full((BLOCK_Q,), float("-inf"), tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    mixed = tl.zeros((BLOCK_Q, SIZE), tl.float32)
    for start in range(0, distinct, BLOCK_K):
        slots = start + tl.arange(0, BLOCK_K)
        tile, seen = keys + slots[:, None] * SIZE, slots[:, None] < distinct
        copies = tl.where(slots == prompt, tl.log2(tl.maximum(LENGTH - prompt, 1).to(tl.float32)), 0.0)
        scores = tl.dot(queries, tl.trans(tl.load(tile, seen, 0.0)), input_precision=PRECISION)
        scores = scores * (SIZE**-0.5 * 1.442695041) + tl.where(slots < distinct, copies, float("-inf"))[None, :]
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(tile + HEADS * LENGTH * SIZE, seen, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision=PRECISION)
        peak, total = higher, total * fade + tl.sum(weights, 1)
    tl.store(out + at, (mixed / total[:, None]).to(out.dtype.element_ty), rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def chained_rotate_into(
    out, x, rotary, tokens, stride,
    N: tl.constexpr, SIZE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):
    zero = wait_for_producer(CHAINED)
    group, lane = (tl.program_id(1) + zero).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    inside = (token < tokens) & (lane < N)
    wide = tl.load(x + (group * tokens + token) * N + lane, inside, 0.0).to(tl.float32)
    wide = rotated_rows(wide, tl.load(rotary + zero + lane, lane < N, 0.0), BLOCK_T, BLOCK)
    tl.store(out + group * stride + token * SIZE + lane, wide.to(out.dtype.element_ty), inside)


def rotate_into(out: Tensor, x: Tensor, rotary: Tensor) -> None:
    groups, tokens, n = x.shape
    launch(
        chained_rotate_into, (-(-tokens // 64), groups), out, x, rotary, tokens, out.stride(0),
        N=n, SIZE=out.stride(1), BLOCK_T=64, BLOCK=power_of_two(n),
    )


def attend_prompt(q: Tensor, text: Tensor, rows: Tensor) -> Tensor:
    (_, heads, length, size), out, exact = text.shape, torch.empty_like(q), q.dtype == torch.float32
    block = 32 if exact else 64
    launch(
        chained_attend_prompt, (heads, -(-len(q) // block)), q, text, rows, out, len(q),
        HEADS=heads, LENGTH=length, SIZE=size, PRECISION="ieee" if exact else "tf32", BLOCK_Q=block, BLOCK_K=32,
        num_stages=2,
    )
    return out


def activate(product: Product, gelu: bool = False, quantise: bool = False, ahead: Tensor | None = None) -> Rows:
    tokens, width, lead = product.raw.shape[0], int(product.raw.shape[1]), 0 if ahead is None else int(ahead.shape[1])
    rows, front = _new_rows(product.raw, tokens, lead + width, quantise), power_of_two(width + 1) // 2
    launch(
        chained_activate, (tokens,), *_operands(product), product.raw if ahead is None else ahead, rows[0], rows[-1],
        WIDTH=width, FRONT=front, BACK=power_of_two(max(width - front, 16)),
        AHEAD=lead, AHEAD_BLOCK=power_of_two(max(lead, 16)), SCALED=product.scale is not None, GELU=gelu,
        QUANTISE=quantise, num_warps=8 if width > 4096 else 4 if width > 2048 else 2,
    )
    return rows


def add(x: Tensor, delta: Product, gate: Tensor | None) -> Tensor:
    tokens, width, total = x.shape[0], int(x.shape[1]), torch.empty_like(x)
    launch(
        chained_add, (tokens,), x, *_operands(delta), x if gate is None else gate, total, _run(tokens, gate),
        WIDTH=width, BLOCK=power_of_two(width), SCALED=delta.scale is not None, GATED=gate is not None,
    )
    return total


def add_norm(
    x: Tensor, delta: Product | None, gate: Tensor | None, gain: Tensor, shift: Tensor, eps: float, quantise: bool,
    by_length: bool = False,
) -> tuple[Tensor, Rows]:
    tokens, width = x.shape[0], int(x.shape[1])
    total, rows = x if delta is None else torch.empty_like(x), _new_rows(x, tokens, width, quantise)
    launch(
        chained_add_norm, (tokens,), x, *_operands(delta or Product(x)), gain if gate is None else gate, gain, shift,
        total, rows[0], rows[-1], _run(tokens, gate, gain),
        WIDTH=width, BLOCK=power_of_two(width), EPS=eps, ADD=delta is not None,
        GATE_STRIDE=width * (gate is not None and gate.ndim > 1), STRIDE=width * (gain.ndim > 1),
        SCALED=delta is not None and delta.scale is not None, GATED=gate is not None, QUANTISE=quantise,
        BY_LENGTH=by_length,
    )
    return total, rows


def rms_norm(product: Product, weight: Tensor, eps: float) -> Tensor:
    (tokens, width), out = product.raw.shape, torch.empty_like(product.raw)
    launch(
        chained_rms_norm, (tokens,), *_operands(product), weight, out,
        WIDTH=width, BLOCK=power_of_two(width), EPS=eps, SCALED=product.scale is not None,
    )
    return out


@renamed(turns="rotary")
def split_heads(
    qkv: Product, q_weight: Tensor, k_weight: Tensor, eps: float, rotary: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    (heads, capacity, size), tokens = keys.shape, len(rotary)
    queries = keys.new_empty(heads, tokens, size)
    launch(
        chained_split_heads, (tokens,), *_operands(qkv), q_weight, k_weight, rotary, queries, keys, values,
        tokens, capacity, WIDTH=heads * size, BLOCK=power_of_two(heads * size), SIZE=size,
        EPS=eps, SCALED=qkv.scale is not None,
    )
    return queries


def place_heads(
    product: Product, weight: Tensor | None, eps: float, rotary: Tensor | None, out: Tensor, start: int
) -> None:
    rows, heads, size = product.raw.shape[0], int(out.shape[2]), int(out.shape[3])
    normed = 0 if weight is None else int(weight.shape[0])
    together = power_of_two(heads) if normed > size else min(8, power_of_two(heads))
    launch(
        chained_place_heads, (rows, -(-heads // together)), *_operands(product),
        product.raw if weight is None else weight, product.raw if rotary is None else rotary, out,
        rows // out.shape[0], start, out.shape[1],
        HEADS=heads, SIZE=size, BLOCK_H=together, BLOCK_S=power_of_two(size),
        NORMED=normed, EPS=eps, ROTATE=rotary is not None, SCALED=product.scale is not None,
        num_warps=4 if together * size > 1024 else 2,
    )


def merge_heads(parts: Tensor, log_sums: Tensor | None, quantise: bool) -> Rows:
    heads, kv_splits, tokens, size = parts.shape
    rows = _new_rows(parts, tokens, heads * size, quantise)
    launch(
        chained_merge_heads, (tokens,), parts, parts if log_sums is None else log_sums, rows[0], rows[-1],
        tokens, WIDTH=heads * size, BLOCK=power_of_two(heads * size), SIZE=size, KV_SPLITS=kv_splits,
        QUANTISE=quantise,
    )
    return rows
# fmt: on


def _operands(product: Product) -> list[Tensor]:
    """A kernel takes a pointer for each operand, and ignores those that its constants leave out."""
    return [product.raw if operand is None else operand for operand in product]


def _run(tokens: int, *modulations: Tensor | None) -> int:
    """How many rows share one row of the modulations."""
    return next((tokens // each.shape[0] for each in modulations if each is not None and each.ndim > 1), tokens)


def _new_rows(like: Tensor, tokens: int, width: int, quantise: bool) -> Rows:
    if not quantise:
        return (like.new_empty(tokens, width),)
    return like.new_empty(tokens, width, dtype=torch.float8_e4m3fn), like.new_empty(tokens, dtype=torch.float32)
