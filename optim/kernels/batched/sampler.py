"""The one-row sampler for each row, with noise that follows from the row's own key and step."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels import MAX_SAMPLED
from optim.kernels.batched import DRAW, MIX
from optim.kernels.decode.sampler import chained_sample, chained_sample_groups
from optim.kernels.launch import launch, power_of_two, wait_for_producer

GOLDEN, FIRST, SECOND = map(tl.constexpr, MIX)
FIELDS = tl.constexpr(DRAW.itemsize // 8)


@triton.jit
def exponential(key, index):
    z = key.to(tl.uint64) + index.to(tl.uint64) * GOLDEN
    z = (z ^ (z >> 30)) * FIRST
    z = (z ^ (z >> 27)) * SECOND
    return -tl.log(((z >> 41).to(tl.float32) + 0.5) * 2.0**-23)


# fmt: off
@triton.jit(do_not_specialize=["draw"])
def chained_score_rows(
    Logits, Draws, Scores, Noise, Peaks, draw,
    V: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):
    row = wait_for_producer(CHAINED) + tl.program_id(1)
    Draw, groups = Draws + row * FIELDS, tl.program_id(0) * TILE + tl.arange(0, TILE)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside, seen, bias = tokens < V, tl.load(Draw + 4), tl.load(Draw + 5)
    counts, allowed, Floats = tl.load(Draw + 8), tl.load(Draw + 9), Draw.to(tl.pointer_type(tl.float32))
    scores = tl.load(Logits + row * V + tokens, inside, float("-inf")).to(tl.float32)
    if (seen != 0) & (draw == 0):
        penalty = tl.load(Floats + 3)
        marked = tl.load(tl.multiple_of(seen.to(tl.pointer_type(tl.int8)), 16) + tokens, inside, 0) != 0
        scores = tl.where(marked, tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty), scores)
    if (bias != 0) & (draw == 0):
        scores += tl.load(tl.multiple_of(bias.to(tl.pointer_type(tl.float32)), 16) + tokens, inside, 0.0)
    if (counts != 0) & (draw == 0):
        presence, frequency = tl.load(Floats + 20), tl.load(Floats + 21)
        times = tl.load(tl.multiple_of(counts.to(tl.pointer_type(tl.int32)), 16) + tokens, inside, 0)
        scores -= tl.where(times > 0, presence + frequency * times.to(tl.float32), 0.0)
    if (allowed != 0) & (draw == 0):
        bits = tl.load(allowed.to(tl.pointer_type(tl.int32)) + tokens // 32, inside, 0) >> tokens % 32
        scores = tl.where(bits & 1 != 0, scores, float("-inf"))
    index = (tl.load(Draw + 3) << 32) + (draw * V + tokens)
    tl.store(Scores + row * V + tokens, scores, inside)
    tl.store(Noise + row * V + tokens, exponential(tl.load(Draw + 2), index), inside)
    peaks = tl.max(tl.where(scores == scores, scores, float("inf")), 1)
    tl.store(Peaks + row * GROUPS + groups, peaks, groups < GROUPS)


@triton.jit(do_not_specialize=["draw"])
def chained_sample_rows(
    Scores, Noise, Draws, Peaks, Kept, Tokens, draw,
    V: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, WHOLE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    row = wait_for_producer(CHAINED) + tl.program_id(0)
    Scores, Noise, Token = Scores + row * V, Noise + row * V, Tokens + row
    Settings = (Draws + row * FIELDS).to(tl.pointer_type(tl.float32))
    Peaks, Kept, min_p = Peaks + row * GROUPS, Kept + row * GROUPS, tl.load(Settings + 22)
    if min_p > 0:  # a token whose noise is infinite never wins, and still counts towards top-k and top-p
        groups = tl.arange(0, GROUPS)
        lowest = tl.max(tl.load(Peaks + groups, groups * GROUP < V, float("-inf"))) + tl.load(Settings) * tl.log(min_p)
        for start in range(0, V, WHOLE):
            tokens = start + tl.arange(0, WHOLE)
            tl.store(Noise + tokens, float("inf"), (tokens < V) & (tl.load(Scores + tokens, tokens < V, 0.0) < lowest))
        tl.debug_barrier()
    if GROUP * GROUPS <= WHOLE:
        chained_sample(Scores, Noise, Settings, Token, V, GROUP * GROUPS, False)
    else:
        chained_sample_groups(Scores, Noise, Settings, Peaks, Kept, Token, V, GROUP, WHOLE // GROUP, GROUPS, False)
    seen, forced = tl.load(Draws + row * FIELDS + 4), tl.load(Draws + row * FIELDS + 6)
    counts = tl.load(Draws + row * FIELDS + 8)
    tl.debug_barrier()
    if forced != 0:
        tl.store(Token, tl.load(forced.to(tl.pointer_type(tl.int64)) + draw))
    elif ((seen | counts) != 0) & (draw == 0):
        token = tl.load(Token, cache_modifier=".cg")
        tl.store(seen.to(tl.pointer_type(tl.int8)) + token, 1, (token >= 0) & (seen != 0))
        tl.atomic_add(counts.to(tl.pointer_type(tl.int32)) + token, 1, (token >= 0) & (counts != 0), sem="relaxed")


def sample(logits: Tensor, draws: Tensor, draw: int = 0) -> Tensor:
    rows, vocabulary = logits.shape
    group = max(64, power_of_two(vocabulary) // MAX_SAMPLED)
    groups, tile = max(1, power_of_two(vocabulary) // group), max(1, 1024 // group)
    scores, noise = (torch.empty_like(logits, dtype=torch.float32) for _ in range(2))
    peaks, kept = scores.new_empty(rows, groups), scores.new_empty(rows, groups, dtype=torch.int32)
    tokens, shape = draws.new_empty(rows), {"V": vocabulary, "GROUP": group, "GROUPS": groups}
    grid = (-(-vocabulary // (group * tile)), rows)
    launch(chained_score_rows, grid, logits, draws, scores, noise, peaks, draw, **shape, TILE=tile)
    launch(
        chained_sample_rows, (rows,), scores, noise, draws, peaks, kept, tokens, draw,
        **shape, WHOLE=MAX_SAMPLED, num_warps=4 if vocabulary <= MAX_SAMPLED else 8,
    )
    return tokens
# fmt: on
