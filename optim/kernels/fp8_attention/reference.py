"""FP8 attention in plain torch, rounding where the kernels do.

Keys and values are smoothed before they are rounded: each channel loses its mean, which would otherwise take up the
three bits of E4M3. That changes nothing else, as a softmax ignores what all its scores share, and the values' mean is
added back. Any vector would do for that, so the mean of a few rows serves.
"""

from __future__ import annotations

import torch
from torch import Tensor

from optim.kernels.dit.reference import E4M3_MAX

TILE = 128
"""Keys that share a scale, and are attended to in one step."""
SAMPLED = 32
HEADROOM = 8
"""A row's largest weight is 2 to this power, so that small weights do not round to zero."""


def attend(q: Tensor, keys: Tensor, values: Tensor, kv_splits: int = 1) -> tuple[Tensor, Tensor]:
    """From [heads, tokens, size] and [heads, length, size], the attention over each split, and its log sum."""
    sampled = torch.arange(SAMPLED, device=q.device) * keys.shape[1] // SAMPLED
    key_mean, value_mean = (part[:, sampled].float().mean(1, keepdim=True) for part in (keys, values))
    queries = _rounded(q.float(), (2,)) * q.shape[2] ** -0.5
    tiles = list(zip((keys - key_mean).split(TILE, 1), (values - value_mean).split(TILE, 1), strict=True))
    parts, log_sums = [], []
    for split in range(kv_splits):
        peak, mixed = torch.full_like(queries[..., :1], -torch.inf), torch.zeros_like(queries)
        total = torch.zeros_like(peak)
        for k, v in tiles[split * len(tiles) // kv_splits : (split + 1) * len(tiles) // kv_splits]:
            scores = queries @ _rounded(k, (1, 2)).mT
            higher = torch.maximum(peak, scores.amax(2, keepdim=True))
            weights, fade = (scores - higher).exp(), (peak - higher).exp()
            mixed = mixed * fade + _e4m3(weights * 2**HEADROOM) @ _rounded(v, (1, 2)) / 2**HEADROOM
            peak, total = higher, total * fade + weights.sum(2, keepdim=True)
        parts.append(mixed / total + value_mean)
        log_sums.append((peak + total.log())[..., 0])
    return torch.stack(parts, 1).to(q.dtype), torch.stack(log_sums, 1)


def _rounded(wide: Tensor, over: tuple[int, ...]) -> Tensor:
    scale = wide.abs().amax(over, keepdim=True).clamp_min(1e-12) / E4M3_MAX
    return _e4m3(wide / scale) * scale


def _e4m3(wide: Tensor) -> Tensor:
    return wide.to(torch.float8_e4m3fn).float()
