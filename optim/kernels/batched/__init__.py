"""The operations of many streams at once. A row's result never depends on the other rows, or on how many there are.

A stream's own memory, such as its KV cache, is given by address. So it can have any size and come and go at any time,
while a CUDA graph that reads the addresses stays as it is.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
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
        ("counts", "i8"),
        ("allowed", "i8"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("min_p", "f4"),
        ("padding", "i4"),
    ]
)
"""How one row is sampled, as twelve int64. `settings` are those of `Sampling`. The noise follows from `key` and `step`.
`row` and `slot` are the caller's own. These are addresses, or 0, and bear on a step's first draw: `seen` (bool [V]),
`bias` (float32 [V]), `counts` (int32 [V], for the two penalties) and `allowed` (int32, a bit for each token). `forced`
(the address of an int64 for each draw) is taken in place of the draws."""

PAGE = 64
"""Positions."""
MAX_SPANS = 16

MIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""The constants of SplitMix64, which gives any element of a random sequence without those before it."""


class Page(NamedTuple):
    """The shape of a run of positions in a KV cache, which is any number of these end to end."""

    layers: int
    pair: int
    kv_heads: int
    positions: int
    head_dim: int


class Reads(NamedTuple):
    """The rows of a step, whose caches are tables of pages' addresses. An entry of zeros is padding."""

    shares: Tensor
    """int64 [any, 6], for rows that take a single step, which come first: the table's address, the position, the row,
    the pages in a span, and `way` of `ways`. A row has an entry for each way, which reads every `ways`th span."""
    tiles: Tensor
    """int64 [any, 4], for rows of prompts within one page: the table's address, the first position and row, and the
    number of rows."""
    arrivals: Tensor
    """int32 [rows, kv_heads], all zeros, and left so."""


class ScaledRows(NamedTuple):
    """Activations in E4M3 [rows, K], which stand for `values * scale[:, None]` in `dtype`."""

    values: Tensor
    scale: Tensor
    dtype: torch.dtype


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
