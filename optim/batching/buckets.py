"""The sizes that a step is padded to, so that a few CUDA graphs serve any number of rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch

BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024)
WIDTH = 256
"""The most streams in one step, unless a batch has its own. A wider step keeps a new stream waiting for longer."""


def bucket(count: int, device: torch.device, buckets: Sequence[int] = BUCKETS) -> int:
    """A CPU has no graphs, so it pads nothing."""
    return next(size for size in buckets if size >= count) if device.type == "cuda" else count
