"""The bounded K/V window, and the rotary positions that let it move for ever."""

from __future__ import annotations

import torch
from torch import Tensor

from optim import kernels
from optim.kernels.dit import reference
from zerostream.workloads.video.config import BLOCK_LATENTS, WINDOW_BLOCKS, VideoConfig

CURRENT, SINK = 0, 1


class Window:
    """One allocation that holds, for each layer and head, the slots [current, sink, recent, recent].

    Attention ignores the order of its keys, so nothing ever shifts: passes write to the same slot at every block,
    and the two recent slots are a ring. A key is rotated once, at its true frame, with angles in float64. Only the
    sink is rotated again, from a clean copy, to stay `span` frames from the end of the current block.
    """

    def __init__(self, config: VideoConfig, span: int, like: Tensor) -> None:
        self.config, self.span, self.block = config, span, 0
        self.slots = like.new_zeros(2, config.layers, config.heads, WINDOW_BLOCKS, config.tokens, config.head_size)
        self.keys, self.values = (held.flatten(2, 3).unbind() for held in self.slots)
        space = config.head_size // 6
        self._frequencies = [
            10_000 ** -(torch.arange(pairs, dtype=torch.float64, device=like.device) / pairs)
            for pairs in (config.head_size // 2 - 2 * space, space, space)
        ]
        self._sink_in_time = self.slots[0].flatten(0, 1)[:, SINK, :, : 2 * len(self._frequencies[0])]
        self.prompt_rows = torch.full((1,), config.text_tokens, device=like.device)
        """The prompt's length. The rows after it are padding, and all alike."""
        self._clean_sink = self._sink_in_time.clone(memory_format=torch.contiguous_format)
        self.move_to(0)

    @property
    def visible(self) -> int:
        """How many keys the current block attends to, its own included."""
        return min(self.block + 1, WINDOW_BLOCKS) * self.config.tokens

    @property
    def full(self) -> bool:
        return self.block + 1 >= WINDOW_BLOCKS

    turns = property(lambda self: self.rotary, doc="Its released name.")

    def advance(self, fused: bool = False) -> None:
        """Keep the current block's K/V, in place of the oldest recent block's, and go on to the next."""
        slot = SINK + 1 + (self.block - 1) % (WINDOW_BLOCKS - 2) if self.block else SINK
        words = self.slots.view(torch.int64)  # a strided copy goes element by element
        words[:, :, :, slot] = words[:, :, :, CURRENT]
        if slot == SINK:
            self._clean_sink.copy_(self._sink_in_time)
        self.move_to(self.block + 1, fused)

    def move_to(self, block: int, fused: bool = False) -> None:
        """Make `block` the current one. At 0 nothing older is visible, so that starts a new scene."""
        self.block, grid, angles = block, self.config.grid, []
        for axis, frequencies in enumerate(self._frequencies):
            start = 0 if axis else block * BLOCK_LATENTS
            places = torch.arange(start, start + grid[axis], dtype=torch.float64, device=frequencies.device)
            angles.append((places.view(-1, *[1] * (3 - axis)) * frequencies).expand(*grid, -1))
        self.rotary = _rotary(torch.cat(angles, -1).flatten(0, 2))
        if (shift := (block + 1) * BLOCK_LATENTS - self.span) > 0:
            run = kernels.for_tensor(self.slots, "dit") if fused else reference
            run.rotate_into(self._sink_in_time, self._clean_sink, _rotary(shift * self._frequencies[0]))

    def fill_with_noise(self, generator: torch.Generator) -> None:
        """A full window at once, for timing. Zeros would flatter: a GPU multiplies them on less power."""
        self.slots.normal_(generator=generator)
        self._clean_sink.copy_(self._sink_in_time)
        self.move_to(WINDOW_BLOCKS)


def _rotary(angles: Tensor) -> Tensor:
    return torch.stack((angles.cos(), angles.sin()), -1).float()
