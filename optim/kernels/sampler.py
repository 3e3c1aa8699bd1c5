"""`optim.sampling.sample` in one kernel, for vocabularies that fit in a block. It bisects instead of sorting."""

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
    for step in range(30):  # weights lie in [0, 1], so their bit patterns have 30 bits
        trial = cutoff | (0x20000000 >> step)
        cutoff = tl.where(tl.sum(tl.where(ranks >= trial, amounts, 0)) >= needed, trial, cutoff)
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


def sample(logits: Tensor, noise: Tensor, settings: Tensor) -> Tensor:
    token, vocabulary = logits.new_empty(1, dtype=torch.int64), logits.shape[1]
    launch(chained_sample, (1,), logits, noise, settings, token, V=vocabulary, BLOCK=power_of_two(vocabulary))
    return token
