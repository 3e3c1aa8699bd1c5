"""Choosing Whisper's next token on the device, under its rules for timestamps, so that a graph holds a whole step."""

from __future__ import annotations

import torch
from torch import Tensor

from optim.layers.sampling import INVALID
from zerostream.workloads.transcription.vocabulary import TIMESTAMPS, Vocabulary


class TimestampRules:
    """A window is a run of segments, each a timestamp, some text and a later timestamp. Time never goes back.

    `noise` is added to the scores: zero is greedy, and Gumbel noise times a temperature samples at that temperature.
    """

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self.first = vocabulary.first_timestamp
        self.ids = torch.arange(self.first + TIMESTAMPS, device=device)
        self.is_timestamp, self.is_text = self.ids >= self.first, self.ids < vocabulary.end
        self.never = (self.ids > vocabulary.end) & ~self.is_timestamp
        self.never[list(vocabulary.suppressed)] = True
        self.not_at_first = ~self.is_timestamp | (self.ids > self.first + vocabulary.latest_start)
        self.earliest = torch.zeros(1, dtype=torch.int64, device=device)
        self.after_timestamp = torch.ones(1, dtype=torch.bool, device=device)

    def begin(self, logits: Tensor, noise: Tensor) -> Tensor:
        """A window's first token."""
        self.after_timestamp.fill_(True)
        return _best(logits[0].float().masked_fill(self.not_at_first, -torch.inf) + noise)

    def follow(self, token: Tensor, logits: Tensor, noise: Tensor) -> Tensor:
        """The token after `token` [1], from the `logits` [1, V] that it gave."""
        timestamp = token >= self.first
        opened = timestamp & self.after_timestamp
        self.earliest.copy_(torch.where(timestamp, token + opened, self.earliest))
        self.after_timestamp.copy_(timestamp)
        closed = timestamp ^ opened
        banned = torch.where(self.is_timestamp, opened | (self.ids < self.earliest), self.is_text & closed)
        scores = logits[0].float().masked_fill(banned | self.never, -torch.inf)
        # Neighbouring timestamps share their probability, so together they compete with the best of the rest.
        is_time = scores[self.first :].logsumexp(0) > scores[: self.first].amax(0)
        return _best(scores.masked_fill(is_time > self.is_timestamp, -torch.inf) + noise)


def _best(scores: Tensor) -> Tensor:
    peak, token = scores.max(0, keepdim=True)
    return torch.where(peak - peak == 0, token, INVALID)
