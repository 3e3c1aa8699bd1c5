"""The operations of many streams at once. A row's result never depends on the other rows, or on how many there are.

A stream's own memory, such as its KV cache, is given by address. So it can have any size and come and go at any time,
while a CUDA graph that reads the addresses stays as it is.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

DRAW = np.dtype(
    [
        ("settings", "f4", 4),
        ("key", "i8"),
        ("step", "i8"),
        ("seen", "i8"),
        ("bias", "i8"),
        ("forced", "i8"),
        ("row", "i4"),
        ("slot", "i4"),
    ]
)
"""How one row is sampled, as eight int64. `settings` are those of `Sampling`. The noise follows from `key` and `step`.
The rest are addresses, or 0: `seen` (bool [V]) and `bias` (float32 [V]) bear on a step's first draw, and `forced`
(int64, one for each draw) is taken in place of the draws. `row` and `slot` are the caller's own."""

MIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""The constants of SplitMix64, which gives any element of a random sequence without those before it."""


class Page(NamedTuple):
    """The shape of a run of positions in a KV cache, which is any number of these end to end."""

    layers: int
    pair: int
    kv_heads: int
    positions: int
    head_dim: int


class Chunks(NamedTuple):
    """A run of frames from each of several streams, end to end. Each field is int64 [frames]."""

    number: Tensor
    """Which chunk the frame is in, from 0. It is -1 for the padding at the end."""
    age: Tensor
    """How many frames of its stream came before it."""
    length: Tensor
    """At a chunk's first frame, its number of frames. Elsewhere 0."""
    state: Tensor
    """At a chunk's first frame, the address of its stream's past."""
