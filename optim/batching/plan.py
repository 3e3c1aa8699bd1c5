"""The plan of a step: all that the host tells the device about it, sent as one array of numbers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optim.batching.buckets import BUCKETS, WIDTH, bucket
from optim.kernels.batched import DRAW, MAX_SPANS, PAGE

SPARE_SHARES = 32
"""Programs beyond one for each step, among which long sequences' spans are dealt out."""
SHORTEST_SPAN = 8
ROWS_PER_TILE = 16
"""A bucket has a tile for each so many of its rows."""


class Shape(NamedTuple):
    """The padded sizes of a plan. Each has a graph of its own."""

    rows: int
    shares: int
    tiles: int

    def split(self, plan: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's two inputs and its position [3, rows], and the `shares` and `tiles` of `Reads`."""
        inputs, shares, tiles = plan.split((3 * self.rows, 6 * self.shares, 4 * self.tiles))
        return inputs.view(3, self.rows), shares.view(self.shares, 6), tiles.view(self.tiles, 4)

    @classmethod
    def of(cls, rows: int, prompts: bool, width: int = WIDTH) -> Shape:
        return cls(rows, min(rows, width) + SPARE_SHARES, -(-rows // ROWS_PER_TILE) if prompts else 0)


class Plan:
    """A row for each sequence that takes a step, and then pieces of prompts. A row has two numbers as its input."""

    def __init__(self, tables: np.ndarray, positions: np.ndarray, inputs: np.ndarray) -> None:
        """The steps: their tables' addresses, their positions, and `inputs` [2, steps]."""
        self._tables, self._positions, self._inputs = tables, positions, [np.vstack((inputs, positions))]
        self._tiles: list[tuple[int, int, int, int]] = []
        self.rows = len(tables)

    @property
    def room(self) -> int:
        """The most rows that one more piece may have."""
        tiles = BUCKETS[-1] // ROWS_PER_TILE - len(self._tiles)
        return max(0, min(BUCKETS[-1] - self.rows, (tiles - 1) * PAGE))

    def add(self, table: int, position: int, inputs: np.ndarray) -> None:
        """A piece of a prompt, from `position` on."""
        stop = position + inputs.shape[1]
        self._inputs.append(np.vstack((inputs, np.arange(position, stop))))
        while position < stop:
            count = min(stop - position, PAGE - position % PAGE)
            self._tiles.append((table, position, self.rows, count))
            position, self.rows = position + count, self.rows + count

    def shape(self, device: torch.device, width: int = WIDTH) -> Shape:
        rows = max(self.rows, (len(self._tiles) - 1) * ROWS_PER_TILE + 1)
        return Shape.of(bucket(rows, device), bool(self._tiles), width)

    def upload(self, shape: Shape, draws: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """The plan, for `shape.split`; and each `DRAW` of `draws` [samplers, streams] as int64."""
        inputs, tiles = np.zeros((3, shape.rows), np.int64), np.zeros((shape.tiles, 4), np.int64)
        inputs[:, : self.rows], inputs[2, self.rows :] = np.hstack(self._inputs), -1
        if self._tiles:  # the longest first, so that the last programs to start are the quickest
            tiles[: len(self._tiles)] = sorted(self._tiles, key=lambda tile: -tile[1])
        sent = upload(
            np.concatenate((draws.view(np.int64), inputs, self._share_out(shape.shares), tiles), None), device
        )
        return sent[draws.nbytes // 8 :], sent[: draws.nbytes // 8].view(*draws.shape, DRAW.itemsize // 8)

    def _share_out(self, count: int) -> np.ndarray:
        """A span's length follows from the position alone. How many programs share the spans changes no bit."""
        pages, shares = self._positions // PAGE + 1, np.zeros((count, 6), np.int64)
        reach = np.maximum(np.ceil(np.maximum(np.sqrt(2 * pages), pages / MAX_SPANS)).astype(np.int64), SHORTEST_SPAN)
        more, spare = (pages - 1) // reach, count - len(pages)
        ways = 1 + (more if (wanted := more.sum()) <= spare else more * spare // wanted)
        rows = np.repeat(np.arange(len(pages)), ways)
        way = np.arange(len(rows)) - (ways.cumsum() - ways)[rows]
        shares.T[:, : len(rows)] = self._tables[rows], self._positions[rows], rows, reach[rows], way, ways[rows]
        return shares


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the work that is queued there."""
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def places(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The `row` and the `slot` of each stream."""
    halves, first = draws.view(torch.int32)[0], DRAW.fields["row"][1] // 4  # type: ignore[index]
    return halves[:, first], halves[:, first + 1]
