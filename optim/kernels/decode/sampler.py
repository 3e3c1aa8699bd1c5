"""`optim.layers.sampling.sample` without its sort, and the penalty that comes before a draw.

The winner of `weight / noise` is taken among all tokens. If it turns out to lie below a cut, then so does every token
that is no likelier, so those are dropped and the next winner is taken. That is the very token that cutting first
would give, and it takes a round or two.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels import MAX_SAMPLED
from optim.kernels.launch import launch, power_of_two, wait_for_producer

TOP_BIT = tl.constexpr(0x20000000)
"""A token's rank is the bit pattern of its weight. Weights lie in [0, 1], so ranks have 30 bits and sort alike."""


@triton.jit
def load_settings(Settings, V: tl.constexpr):
    # Greedy is a draw among the likeliest tokens, with no noise.
    temperature, top_k = tl.load(Settings), tl.load(Settings + 1).to(tl.int32)
    top_k = tl.where(temperature > 0, tl.where(top_k > 0, top_k, V), 1)
    return temperature, top_k, tl.where(temperature > 0, tl.load(Settings + 2), 1.0)


@triton.jit
def load_scores(Logits, tokens, inside):
    scores = tl.load(Logits + tokens, mask=inside, other=float("-inf")).to(tl.float32)
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit
def weigh(scores, best, temperature):
    # A NaN would never lose a round. It is found by its bits, as the assembler may take `exp` to be never NaN.
    ranks = tl.exp((scores - best) / tl.maximum(temperature, 1e-30)).to(tl.int32, bitcast=True)
    ranks = tl.where(ranks >> 30 == 0, ranks, 0)
    return ranks.to(tl.float32, bitcast=True), ranks


@triton.jit
def bid(weights, ranks, noise, temperature):
    # Bids sort by `weight / noise`, and their low half is the rank.
    drawn = tl.where(temperature > 0, weights / noise, weights)
    return ((drawn.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.int64) << 32) | ranks.to(tl.int64)


@triton.jit
def narrow(cutoff, bit, reached, needed):
    # One round of bisecting for the highest cutoff that `needed` ranks reach.
    return tl.where(reached >= needed, cutoff | bit, cutoff), tl.where(reached == needed, 0, bit >> 1)


@triton.jit
def top_k_cutoff(ranks, top_k):
    cutoff, bit = 0, tl.full((), TOP_BIT, tl.int32)
    while bit > 0:
        cutoff, bit = narrow(cutoff, bit, tl.sum((ranks >= (cutoff | bit)).to(tl.int32)), top_k)
    return cutoff


@triton.jit
def chained_sample(Logits, Noise, Settings, Token, V: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    ready = wait_for_producer(CHAINED)
    tokens = tl.arange(0, BLOCK)
    scores = load_scores(Logits + ready, tokens, tokens < V)
    noise = tl.load(Noise + ready + tokens, mask=tokens < V, other=1.0)
    temperature, top_k, top_p = load_settings(Settings + ready, V)
    best = tl.max(scores)
    weights, ranks = weigh(scores, best, temperature)
    bids = bid(weights, ranks, noise, temperature)

    lowest, allowed = 0, 0.0
    if top_p < 1:
        lowest = top_k_cutoff(ranks, top_k)
        allowed = top_p * tl.sum(tl.where(ranks >= lowest, weights, 0.0))
    finite = tl.abs(best) < float("inf")
    winner, cut = tl.zeros((), tl.int64), finite
    while cut:
        winner = tl.max(tl.where(ranks >= lowest, bids, -1))
        lowest = (winner & 0xFFFFFFFF).to(tl.int32) + 1
        likelier = tl.sum((ranks >= lowest).to(tl.int32))
        cut = likelier >= top_k
        if top_p < 1:
            cut |= (likelier > 0) & (tl.sum(tl.where(ranks >= lowest, weights, 0.0)) >= allowed)
    token = tl.min(tl.where(bids == winner, tokens, V))
    tl.store(Token + ready, tl.where(finite, token, -1).to(tl.int64))


@triton.jit
def chained_peaks(Logits, Peaks, V: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr):
    groups = wait_for_producer(CHAINED) + tl.program_id(0) * TILE + tl.arange(0, TILE)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    tl.store(Peaks + groups, tl.max(load_scores(Logits, tokens, tokens < V), 1))


@triton.jit
def load_tile(Logits, Kept, start, kept, best, temperature, V: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    slots = start + tl.arange(0, TILE)
    groups = tl.load(Kept + slots, mask=slots < kept, other=V // GROUP + 1)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    weights, ranks = weigh(load_scores(Logits, tokens, tokens < V), best, temperature)
    return tokens, weights, ranks


@triton.jit
def reaching(Logits, Kept, kept, best, temperature, lowest, V: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    # The number and the weight of the tokens that rank at least `lowest`.
    count, mass = 0, 0.0
    for start in range(0, kept, TILE):
        _, weights, ranks = load_tile(Logits, Kept, start, kept, best, temperature, V, GROUP, TILE)
        count += tl.sum((ranks >= lowest).to(tl.int32))
        mass += tl.sum(tl.where(ranks >= lowest, weights, 0.0))
    return count, mass


# fmt: off
@triton.jit
def chained_sample_groups(
    Logits, Noise, Settings, Peaks, Kept, Token,
    V: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):
    # The top k tokens lie in the k groups with the highest peaks, so only those are read, a tile at a time.
    ready = wait_for_producer(CHAINED)
    Logits, Noise, Kept, groups = Logits + ready, Noise + ready, Kept + ready, tl.arange(0, BLOCK)
    temperature, top_k, top_p = load_settings(Settings + ready, V)
    peaks = load_scores(Peaks + ready, groups, groups * GROUP < V)
    best = tl.max(peaks)
    _, peak_ranks = weigh(peaks, best, temperature)
    lowest = top_k_cutoff(peak_ranks, top_k)
    keep = (peak_ranks >= lowest) & (peak_ranks > 0)
    kept = tl.sum(keep.to(tl.int32))
    tl.store(Kept + tl.cumsum(keep.to(tl.int32), 0) - 1, groups, mask=keep)
    tl.debug_barrier()

    allowed = 0.0
    if top_p < 1:
        cutoff, bit = 0, tl.where(top_k < V, TOP_BIT, 0)
        while bit > 0:
            reached = top_k + 1  # as it is, at least, for any cutoff that the peaks alone reach
            if (cutoff | bit) > lowest:
                reached, mass = reaching(Logits, Kept, kept, best, temperature, cutoff | bit, V, GROUP, TILE)
            cutoff, bit = narrow(cutoff, bit, reached, top_k)
        lowest = cutoff
        reached, mass = reaching(Logits, Kept, kept, best, temperature, lowest, V, GROUP, TILE)
        allowed = top_p * mass
    token, cut = tl.full((), -1, tl.int32), tl.abs(best) < float("inf")
    while cut:
        winner = tl.full((), -1, tl.int64)
        for start in range(0, kept, TILE):
            tokens, weights, ranks = load_tile(Logits, Kept, start, kept, best, temperature, V, GROUP, TILE)
            noise = tl.load(Noise + tokens, mask=tokens < V, other=1.0)
            bids = tl.where(ranks >= lowest, bid(weights, ranks, noise, temperature), -1)
            highest = tl.max(bids)
            token = tl.where(highest > winner, tl.min(tl.where(bids == highest, tokens, V)), token)
            winner = tl.maximum(winner, highest)
        lowest = (winner & 0xFFFFFFFF).to(tl.int32) + 1
        likelier, mass = reaching(Logits, Kept, kept, best, temperature, lowest, V, GROUP, TILE)
        cut = (likelier >= top_k) | ((top_p < 1) & (likelier > 0) & (mass >= allowed))
    tl.store(Token + ready, token.to(tl.int64))
# fmt: on


@triton.jit
def chained_penalties(Logits, Seen, Bias, Settings, Y, V: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    ready = wait_for_producer(CHAINED)
    tokens = ready + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scores, penalty = tl.load(Logits + tokens, tokens < V).to(tl.float32), tl.load(Settings + ready + 3)
    penalised = tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty)
    scores = tl.where(tl.load(Seen + tokens, tokens < V), penalised, scores)
    tl.store(Y + tokens, scores + tl.load(Bias + tokens, tokens < V), tokens < V)


def apply_penalties(logits: Tensor, seen: Tensor, bias: Tensor, settings: Tensor) -> Tensor:
    y, vocabulary = torch.empty_like(logits, dtype=torch.float32), logits.shape[1]
    launch(chained_penalties, (-(-vocabulary // 1024),), logits, seen, bias, settings, y, V=vocabulary, BLOCK=1024)
    return y


def sample(logits: Tensor, noise: Tensor, settings: Tensor) -> Tensor:
    token, vocabulary = logits.new_empty(1, dtype=torch.int64), logits.shape[1]
    if vocabulary <= MAX_SAMPLED:
        launch(chained_sample, (1,), logits, noise, settings, token, V=vocabulary, BLOCK=power_of_two(vocabulary))
        return token
    group = max(64, power_of_two(vocabulary) // MAX_SAMPLED)
    shape = {"V": vocabulary, "GROUP": group, "TILE": max(1, MAX_SAMPLED // group)}
    block = power_of_two(vocabulary) // group
    peaks, kept = logits.new_empty(block, dtype=torch.float32), logits.new_empty(block, dtype=torch.int32)
    launch(chained_peaks, (-(-vocabulary // (group * shape["TILE"])),), logits, peaks, **shape)
    launch(chained_sample_groups, (1,), logits, noise, settings, peaks, kept, token, **shape, BLOCK=block, num_warps=8)
    return token
