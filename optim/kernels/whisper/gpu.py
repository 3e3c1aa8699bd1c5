"""The Triton twin of each function in `reference`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import gelu as gelu

from optim.kernels import whisper
from optim.kernels.batched.matmul import sum_parts
from optim.kernels.batched.sampler import exponential
from optim.kernels.launch import launch, power_of_two, wait_for_producer
from optim.layers import sampling

TOKEN, PHASE, EARLIEST, KEY, TEMPERATURE, FORCED, FIELDS = map(tl.constexpr, range(whisper.FIELDS + 1))
LANGUAGE, FIRST, OPENED, TEXT, CLOSED = map(tl.constexpr, range(whisper.PHASES))
INVALID, LOWEST = tl.constexpr(sampling.INVALID), tl.constexpr(-1e30)


# fmt: off
@triton.jit(do_not_specialize=["layer"])
def chained_attend_audio(
    Query, Audios, Y, layer,
    HEADS: tl.constexpr, POSITIONS: tl.constexpr, D: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
):
    dtype: tl.constexpr = Y.dtype.element_ty
    head, row = tl.program_id(0), wait_for_producer(CHAINED) + tl.program_id(1)
    channels, address = tl.arange(0, BLOCK_D)[None, :], tl.load(Audios + row)
    if address != 0:
        Keys = tl.multiple_of(address.to(tl.pointer_type(dtype)), 16) + (layer * 2 * HEADS + head) * (POSITIONS * D)
        query = sum_parts(Query + (row * SPLITS * HEADS + head) * D + channels, channels < D, HEADS * D, SPLITS)
        query = tl.broadcast_to(query.to(dtype), (16, BLOCK_D))  # the smallest tile of the matrix units
        peak, total = tl.full((16,), float("-inf"), tl.float32), tl.zeros((16,), tl.float32)
        mixed = tl.zeros((16, BLOCK_D), tl.float32)
        for start in range(0, POSITIONS, BLOCK_P):
            positions = start + tl.arange(0, BLOCK_P)
            Tile, inside = Keys + positions[:, None] * D + channels, (positions[:, None] < POSITIONS) & (channels < D)
            keys, values = tl.load(Tile, inside, 0.0), tl.load(Tile + HEADS * POSITIONS * D, inside, 0.0)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * D**-0.5
            scores = tl.where(positions[None, :] < POSITIONS, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            mixed = tl.dot(weights.to(dtype), values, mixed * fade[:, None], input_precision="ieee")
            peak, total = higher, total * fade + tl.sum(weights, 1)
        copies = tl.arange(0, 16)[:, None]
        Out = Y + (row * HEADS + head + copies) * D + channels
        tl.store(Out, mixed / total[:, None], (copies == 0) & (channels < D))


@triton.jit
def survey(Logits, Allowed, low, high, earliest, key, temperature, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    """Of the tokens from `low` to `high`: the top score, the log of their sum, and the winner with its noisy score."""
    peak, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    best, winner = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(low, high, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = tl.load(Logits + ids, ids < high, float("-inf")).to(tl.float32)
        if MASKED:
            scores = tl.where((tl.load(Allowed + ids, ids < high, 0) != 0) & (ids >= earliest), scores, float("-inf"))
        higher = tl.maximum(peak, scores)
        peak, total = higher, total * tl.exp(peak - higher) + tl.exp(scores - higher)
        if temperature > 0:
            scores -= temperature * tl.log(exponential(key, ids))
        winner, best = tl.where(scores > best, ids, winner), tl.where(scores > best, scores, best)
    top, noisy = tl.max(peak, 0), tl.max(best, 0)
    token = tl.min(tl.where(best == noisy, winner, high), 0)
    return top, top + tl.log(tl.sum(total * tl.exp(peak - top), 0)), noisy, token


@triton.jit
def chained_choose(
    Logits, States, Slots, Allowed, Results,
    V: tl.constexpr, FIRST_TIME: tl.constexpr, NO_SPEECH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):
    row = wait_for_producer(CHAINED) + tl.program_id(0)
    Row, State = Logits + row * V, States + tl.load(Slots + row) * FIELDS
    phase, earliest = tl.load(State + PHASE), tl.load(State + EARLIEST)
    key, forced, Mask = tl.load(State + KEY), tl.load(State + FORCED), Allowed + phase * V
    temperature = tl.where(phase == LANGUAGE, 0.0, tl.load(State + TEMPERATURE).to(tl.float32) * 1e-6)
    word_top, words, word_score, word = survey(Row, Mask, 0, FIRST_TIME, 0, key, temperature, True, BLOCK)
    _, times, time_score, time = survey(Row, Mask, FIRST_TIME, V, earliest, key, temperature, True, BLOCK)
    is_time, higher = times > word_top, tl.maximum(words, times)
    total = tl.where(is_time, times, higher + tl.log(tl.exp(words - higher) + tl.exp(times - higher)))
    token = tl.where(is_time | (time_score > word_score), time, word).to(tl.int64)
    token = tl.minimum(tl.where((forced >= 0) & (phase != LANGUAGE), forced, token), V - 1)
    silence = 0.0
    if phase <= FIRST:
        _top, whole, _score, _token = survey(Row, Mask, 0, V, 0, key, 0.0 * temperature, False, BLOCK)
        silence = tl.load(Row + NO_SPEECH).to(tl.float32) - whole
    tl.store(Results + row * 3, tl.where((total - total == 0) & (words == words), token, INVALID).to(tl.float32))
    tl.store(Results + row * 3 + 1, tl.load(Row + token).to(tl.float32) - total)
    tl.store(Results + row * 3 + 2, silence)

    timestamp = token >= FIRST_TIME
    following = tl.where(timestamp, tl.where(phase == TEXT, CLOSED, OPENED), TEXT)
    tl.debug_barrier()  # every warp has read the state
    tl.store(State + TOKEN, token)
    tl.store(State + PHASE, tl.where(phase == LANGUAGE, FIRST, following))
    tl.store(State + EARLIEST, tl.where(timestamp, token + (following == OPENED).to(tl.int64), earliest))
    tl.store(State + KEY, key + 1)


def attend_audio(query: Tensor, audios: Tensor, like: Tensor, layer: int) -> Tensor:
    (rows, splits, width), (heads, positions, size) = query.shape, like.shape[2:]
    y = like.new_empty(rows, width)
    launch(
        chained_attend_audio, (heads, rows), query, audios, y, layer,
        HEADS=heads, POSITIONS=positions, D=size, SPLITS=splits, BLOCK_P=64, BLOCK_D=max(16, power_of_two(size)),
        num_warps=2, num_stages=3 if like.element_size() == 2 else 1,
    )
    return y


def choose(logits: Tensor, states: Tensor, slots: Tensor, allowed: Tensor, first: int, no_speech: int) -> Tensor:
    rows, vocabulary = logits.shape
    results = logits.new_empty(rows, 3, dtype=torch.float32)
    launch(
        chained_choose, (rows,), logits, states, slots.contiguous(), allowed.view(torch.int8), results,
        V=vocabulary, FIRST_TIME=first, NO_SPEECH=no_speech, BLOCK=min(4096, power_of_two(vocabulary)), num_warps=16,
    )
    return results
# fmt: on
