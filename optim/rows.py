"""Two small operations between a decoder's steps. They are modules of their own so that `fuse` can find them."""

from __future__ import annotations

from torch import Tensor, nn


class RowLinear(nn.Linear):
    """A linear that only ever sees a row or two, such as a head. `fp8` leaves it in full precision."""


class Lookup(nn.Module):
    """One row of a table. Unlike `nn.Embedding`, it tolerates the sampler's INVALID token."""

    def forward(self, table: Tensor, token: Tensor) -> Tensor:
        return table[token]
