"""Feeding a prompt to a decoder."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.fusion.decoder import FusedDecoder
from optim.fusion.prefill import fused_prefill
from optim.graphs.graphed import Graphed
from optim.layers.decoder import Decoder
from optim.layers.kv_cache import KVCache
from optim.options import Options

SMALLEST_BUCKET = 64


class Prefill:
    """Runs the original weights, whatever the switches: many rows at once are no job for one-row FP8 kernels.

    On a GPU a prompt is padded to a power of two, so that `steady_graph` can replay it from a handful of graphs.
    It is padded without the switch too, where launching is the whole cost, so that the switch changes no bit.
    """

    def __init__(self, decoder: Decoder, state: KVCache) -> None:
        self.decoder, self.state = decoder, state
        self._graphed = {step: Graphed(step, "steady_graph") for step in (Decoder.prefill, fused_prefill)}

    def __call__(self, rows: Tensor, options: Options, variant: Decoder | None = None) -> Tensor:
        """Start a stream from `rows` [T, H], on a clean cache; returns the last row's hidden state.

        The prefill is fused if `variant`, which will take the steps after it, is.
        """
        self.state.reset()
        step = fused_prefill if isinstance(variant, FusedDecoder) else Decoder.prefill
        length = torch.full((1,), len(rows), device=rows.device)
        if not rows.is_cuda:
            self.state.filled = len(rows)
            return step(self.decoder, rows, self.state, length)
        bucket = min(self.state.capacity, max(SMALLEST_BUCKET, 1 << (len(rows) - 1).bit_length()))
        self.state.filled = bucket
        padded = F.pad(rows, (0, 0, 0, bucket - len(rows)))
        return self._graphed[step].under(options)(self.decoder, padded, self.state, length)
