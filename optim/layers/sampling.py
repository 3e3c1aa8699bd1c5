"""Sampling that can sit inside a CUDA graph.

Randomness is drawn outside, from the request's own generator, and every setting is a tensor.
So nothing is frozen at capture, and an eager step and a replay choose the same token.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

INVALID = -1
"""The token drawn from logits that are not finite. It is a safe index, so a graph runs on until the host sees it."""


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. `top_k` 0 and `top_p` 1 cut nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= torch.finfo(torch.float32).max:
            raise ValueError(f"The temperature must be 0 or more, and fit a float32, not {str(self.temperature)[:20]}.")
        if not 0 <= self.top_k < math.inf or self.top_k % 1:
            raise ValueError(f"Top-k must be a whole number, 0 or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"Top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 0.1 <= self.repetition_penalty <= 10:
            raise ValueError(f"The repetition penalty must be from 0.1 to 10, not {self.repetition_penalty}.")

    def tensor(self, device: torch.device) -> Tensor:
        """The `settings` argument of `Sampler` and `penalise`."""
        values = [self.temperature, min(self.top_k, 2**24), self.top_p, self.repetition_penalty]
        return torch.tensor(values, dtype=torch.float32, device=device)


FORCING = Sampling(temperature=1e6)
"""Flattens any logits, so that `forcing_noise` alone decides."""


def draw_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.empty(shape, device=generator.device).exponential_(generator=generator)


def forcing_noise(tokens: Tensor, vocabulary: int) -> Tensor:
    """Noise [..., vocabulary] that makes a sampler set to `FORCING` choose `tokens` [...].

    This teacher-forces a step through the very code, and the very graph, that serves requests.
    """
    return torch.ones(*tokens.shape, vocabulary, device=tokens.device).scatter_(-1, tokens[..., None], 1e-9)


def penalise(logits: Tensor, seen: Tensor, settings: Tensor) -> Tensor:
    """Apply the repetition penalty, in float32, to the tokens marked in `seen` [V]."""
    scores, penalty = logits.float(), settings[3]
    return torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)


def apply_penalties(logits: Tensor, seen: Tensor, bias: Tensor, settings: Tensor) -> Tensor:
    """`penalise`, then add the float32 `bias` [V], in which -inf bans a token."""
    return penalise(logits, seen, settings) + bias


class Sampler(nn.Module):
    """Temperature, top-k, then top-p; ties at a cut are kept. A module, so that `fuse` can replace it."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    def forward(self, logits: Tensor, noise: Tensor, settings: Tensor) -> Tensor:
        """`logits` [1, V] and exponential `noise` [V] give a token [1]."""
        return sample(logits, noise, settings)

    def apply_penalties(self, logits: Tensor, seen: Tensor, bias: Tensor, settings: Tensor) -> Tensor:
        return apply_penalties(logits, seen, bias, settings)

    def restrain(self, logits: Tensor, seen: Tensor, bias: Tensor, settings: Tensor) -> Tensor:
        """The released name of `apply_penalties`."""
        return self.apply_penalties(logits, seen, bias, settings)


def sample(logits: Tensor, noise: Tensor, settings: Tensor) -> Tensor:
    temperature, top_k, top_p = settings[0], settings[1:2], settings[2]
    scores = logits[0].float()
    best, greedy = scores.max(dim=0, keepdim=True)
    weights = ((scores - best) / temperature.clamp_min(1e-30)).exp()
    ranked = weights.sort(descending=True).values
    in_top_k = ranked >= ranked[top_k.long().clamp_max(len(ranked)) - 1]  # top-k 0 wraps round to the last
    mass = (ranked * in_top_k).cumsum(0)
    in_top_p = (mass - ranked < top_p * mass[-1]) | (top_p >= 1)
    cutoff = torch.where(in_top_k & in_top_p, ranked, 1.0).min()
    drawn = torch.where(weights >= cutoff, weights / noise, -1.0).argmax(dim=0, keepdim=True)
    return torch.where(best.isfinite(), torch.where(temperature > 0, drawn, greedy), INVALID)
