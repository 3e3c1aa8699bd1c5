"""What each kernel computes, in plain torch, a row at a time."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.kernels.batched import MIX
from optim.kernels.batched.reference import _at, _rows
from optim.kernels.whisper import CLOSED, FIRST, LANGUAGE, OPENED, TEXT
from optim.layers.sampling import INVALID


def gelu(x: Tensor) -> Tensor:
    return torch.cat([F.gelu(row) for row in _rows(x)])


def attend_audio(query: Tensor, audios: Tensor, like: Tensor, layer: int) -> Tensor:
    """Attention from the parts `query` of a `matmul` to all of a window. Returns [rows, heads * D].

    Each row has the address of its window's keys and values, which are `like` [layers, 2, heads, positions, D].
    A row whose address is 0 is padding, and its result is undefined.
    """
    y, (heads, _, size) = like.new_zeros(len(query), query.shape[2]), like.shape[2:]
    for row, address in enumerate(audios.tolist()):
        if address:
            keys, values = _at(address, like.dtype, *like.shape)[layer].float()
            scores = query[row].float().sum(0).view(heads, 1, size) * size**-0.5 @ keys.mT
            y[row] = (scores.softmax(-1) @ values).flatten()
    return y


def choose(logits: Tensor, states: Tensor, slots: Tensor, allowed: Tensor, first: int, no_speech: int) -> Tensor:
    """Draw each row's token from `logits` [rows, V], and move its entry of `states` on. Nothing waits for the host.

    `allowed` [phases, V] says which tokens may come, and timestamps are those from `first` on. Returns float32
    [rows, 3]: the token, its log-probability among those allowed and, up to the first timestamp, that of `no_speech`.
    """
    ids, results = torch.arange(logits.shape[1], device=logits.device), []
    for row, slot in zip(_rows(logits.float()), slots.long().split(1), strict=True):
        _, phase, earliest, key, temperature, forced = states[slot].unbind(1)
        scores = row[0].masked_fill(~allowed[phase][0] | ((ids >= first) & (ids < earliest)), -torch.inf)
        # Neighbouring timestamps share their probability, so together they compete with the best of the rest.
        is_time = scores[first:].logsumexp(0) > scores[:first].amax(0)
        scores = scores.masked_fill(is_time & (ids < first), -torch.inf)
        peak, token = (scores - temperature * (phase != LANGUAGE) * 1e-6 * _noise(key, ids).log()).max(0, keepdim=True)
        token = torch.where((forced >= 0) & (phase != LANGUAGE), forced, token)
        silence = torch.where(phase <= FIRST, row[0, no_speech] - row[0].logsumexp(0), 0)
        checked = torch.where(peak - peak == 0, token, INVALID)
        results.append(torch.cat([checked.float(), scores[token] - scores.logsumexp(0), silence]))
        timestamp = token >= first
        following = torch.where(timestamp, torch.where(phase == TEXT, CLOSED, OPENED), TEXT)
        earliest = torch.where(timestamp, token + (following == OPENED), earliest)
        following = torch.where(phase == LANGUAGE, FIRST, following)
        states[slot] = torch.stack([token, following, earliest, key + 1, temperature, forced], 1)
    return torch.stack(results)


def _noise(key: Tensor, ids: Tensor) -> Tensor:
    """Exponential, by SplitMix64."""
    golden, first, second = (constant - 2**64 for constant in MIX)
    z = key + ids * golden
    z = (z ^ (z >> 30 & 2**34 - 1)) * first
    z = (z ^ (z >> 27 & 2**37 - 1)) * second
    return -(((z >> 41 & 2**23 - 1) + 0.5) * 2.0**-23).log()
