"""The keys and values that a decoder has seen."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from optim.layers import rope


class CacheShape(Protocol):
    """What a cache needs of a `DecoderConfig`."""

    @property
    def layers(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    def frequencies(self) -> Tensor: ...


class KVCache:
    """One stream's state. Its tensors never move, so a CUDA graph can hold them: `reset` it between streams.

    The caller keeps the stream within `capacity` positions.
    """

    def __init__(self, config: CacheShape, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        self.capacity = capacity
        self.held = torch.zeros(
            2, config.layers, config.kv_heads, capacity, config.head_dim, device=device, dtype=dtype
        )
        self.keys, self.values = (list(half) for half in self.held)
        self.filled = capacity
        """No later position has been written. A caller that keeps this up to date makes `save` cheap."""
        self.position = torch.zeros(1, device=device, dtype=torch.int64)
        self.slots = torch.arange(capacity, device=device)
        self.cos, self.sin = rope.angles(self.slots, config.frequencies().to(device), dtype)

    def reset(self) -> None:
        # Masking is not enough: a NaN left in a masked slot would still poison the next stream.
        self.held.zero_()
        self.position.zero_()

    def save(self) -> tuple[Tensor, Tensor]:
        return self.held[:, :, :, : self.filled].clone(), self.position.clone()

    def restore(self, saved: tuple[Tensor, Tensor]) -> None:
        held, position = saved
        filled = held.shape[3]
        self.held[:, :, :, filled : self.filled].zero_()
        self.held[:, :, :, :filled] = held
        self.position.copy_(position)
        self.filled = filled
