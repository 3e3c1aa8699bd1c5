"""Small operations between a decoder's steps. They are modules of their own so that `fuse` can find them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RowLinear(nn.Linear):
    """A linear that only ever sees a row or two, such as a head. `fp8` leaves it in full precision."""


class Lookup(nn.Module):
    """Reads tables. Unlike `nn.Embedding`, it tolerates the sampler's INVALID token."""

    def forward(self, table: Tensor, token: Tensor) -> Tensor:
        return table[token]

    def score(self, table: Tensor, x: Tensor) -> Tensor:
        """`x` [1, H] against every row: a head."""
        return F.linear(x, table)

    def sum(self, first: Tensor, rest: Tensor, tokens: Tensor) -> Tensor:
        return sum_rows(first, rest, tokens)


def sum_rows(first: Tensor, rest: Tensor, tokens: Tensor) -> Tensor:
    """For `tokens` [N], or each row of [F, N], the sum of a row from each table: `first`, then `rest` end to end."""
    tokens = torch.atleast_2d(tokens)
    starts = torch.arange(0, len(rest), len(rest) // (tokens.shape[1] - 1), device=tokens.device)
    return torch.cat((first[tokens[:, :1]], rest[tokens[:, 1:] + starts]), dim=1).sum(dim=1)
