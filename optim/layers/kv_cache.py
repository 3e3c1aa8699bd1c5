"""The keys and values that a decoder has seen."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from optim.layers import rope

if TYPE_CHECKING:
    from optim.layers.decoder import DecoderConfig


class KVCache:
    """One stream's state. Its tensors never move, so a CUDA graph can hold them: `reset` it between streams.

    The caller keeps the stream within `capacity` positions.
    """

    def __init__(self, config: DecoderConfig, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        shape = (config.kv_heads, capacity, config.head_dim)
        self.capacity = capacity
        self.keys = [torch.zeros(shape, device=device, dtype=dtype) for _ in range(config.layers)]
        self.values = [torch.zeros(shape, device=device, dtype=dtype) for _ in range(config.layers)]
        self.position = torch.zeros(1, device=device, dtype=torch.int64)
        self.slots = torch.arange(capacity, device=device)
        self.cos, self.sin = rope.angles(self.slots, config.frequencies().to(device), dtype)

    def reset(self) -> None:
        # Masking is not enough: a NaN left in a masked slot would still poison the next stream.
        torch._foreach_zero_(self.keys + self.values)
        self.position.zero_()
