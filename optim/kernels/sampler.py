"""`optim.sampling.sample` in one kernel, for vocabularies that fit in a block.

It bisects instead of sorting. The row lookup that follows a draw is here too.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, wait_for_producer


@triton.jit
def highest_cutoff(ranks, amounts, needed):
    # The highest rank at which the `amounts` of that rank and above still add up to `needed`.
    cutoff = 0
    bit = 0x20000000  # weights lie in [0, 1], so their bit patterns have 30 bits
    while bit > 0:
        reached = tl.sum(tl.where(ranks >= (cutoff | bit), amounts, 0))
        cutoff = tl.where(reached >= needed, cutoff | bit, cutoff)
        bit = tl.where(reached == needed, 0, bit >> 1)  # no finer cutoff would keep other tokens
    return cutoff


@triton.jit
def chained_sample(Logits, Noise, Settings, Token, V: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    ready = wait_for_producer(CHAINED)
    tokens = tl.arange(0, BLOCK)
    scores = tl.load(Logits + ready + tokens, mask=tokens < V, other=float("-inf")).to(tl.float32)
    noise = tl.load(Noise + ready + tokens, mask=tokens < V, other=1.0)
    temperature = tl.load(Settings + ready)
    top_k = tl.load(Settings + ready + 1).to(tl.int32)
    top_p = tl.load(Settings + ready + 2)

    scores = tl.where(scores == scores, scores, float("inf"))
    best = tl.max(scores)
    if temperature > 0:
        weights = tl.exp((scores - best) / tl.maximum(temperature, 1e-30))
        ranks = weights.to(tl.int32, bitcast=True)  # non-negative floats sort as their bits do
        if top_k > 0:
            weights = tl.where(ranks >= highest_cutoff(ranks, 1, top_k), weights, 0.0)
        if top_p < 1:
            weights = tl.where(ranks >= highest_cutoff(ranks, weights, top_p * tl.sum(weights)), weights, 0.0)
        scores = weights / noise
    token = tl.where(tl.abs(best) < float("inf"), tl.argmax(scores, 0), -1)
    tl.store(Token + ready, token.to(tl.int64))


@triton.jit
def chained_lookup(Table, Token, Y, V: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    ready = wait_for_producer(CHAINED)
    columns = tl.arange(0, BLOCK)
    row = (tl.load(Token + ready) + V) % V
    tl.store(Y + ready + columns, tl.load(Table + row * H + columns, mask=columns < H), mask=columns < H)


def lookup(table: Tensor, token: Tensor) -> Tensor:
    rows, width = table.shape
    y = table.new_empty(1, width)
    launch(chained_lookup, (1,), table, token, y, V=rows, H=width, BLOCK=power_of_two(width))
    return y


def sample(logits: Tensor, noise: Tensor, settings: Tensor) -> Tensor:
    token, vocabulary = logits.new_empty(1, dtype=torch.int64), logits.shape[1]
    launch(chained_sample, (1,), logits, noise, settings, token, V=vocabulary, BLOCK=power_of_two(vocabulary))
    return token
