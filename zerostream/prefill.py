"""Feeding a prompt to a decoder."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from optim import Decoder, Graphed, KVCache, Options

SMALLEST_BUCKET = 64


class Prefill:
    """Runs the original weights, whatever the switches: many rows at once are no job for one-row kernels.

    On a GPU a prompt is padded to a power of two, so that `steady_graph` can replay it from a handful of graphs.
    It is padded without the switch too, where launching is the whole cost, so that the switch changes no bit.
    """

    def __init__(self, decoder: Decoder, state: KVCache) -> None:
        self.decoder, self.state = decoder, state
        self._prefill = cache(lambda on: Graphed(decoder.prefill, "steady_graph", enabled=on))

    def __call__(self, rows: Tensor, options: Options) -> Tensor:
        """Start a stream from `rows` [T, H], on a clean cache; returns the last row's hidden state."""
        self.state.reset()
        if not rows.is_cuda:
            return self.decoder.prefill(rows, self.state)
        bucket = min(self.state.capacity, max(SMALLEST_BUCKET, 1 << (len(rows) - 1).bit_length()))
        length = torch.full((1,), len(rows), device=rows.device)
        return self._prefill(options.steady_graph)(F.pad(rows, (0, 0, 0, bucket - len(rows))), self.state, length)
