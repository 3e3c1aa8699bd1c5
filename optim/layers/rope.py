"""Rotary position embeddings, in the half-split layout of Llama and Qwen."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

SCALINGS = ("default", "linear", "llama3")


def frequencies(head_dim: int, theta: float, scaling: Mapping[str, Any] | None = None) -> Tensor:
    """Radians per position for each of the `head_dim / 2` pairs."""
    plain = 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim)
    scaling = scaling or {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind not in SCALINGS:
        raise ValueError(f"RoPE scaling {kind!r} is not supported (only {', '.join(SCALINGS)}).")
    if kind == "default":
        return plain
    slowed = plain / scaling["factor"]
    if kind == "linear":
        return slowed
    # Pairs that turn often within the original context keep their speed; slow ones are stretched.
    cycles = plain * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(slowed, plain, ((cycles - low) / (high - low)).clamp(0, 1))


def angles(positions: Tensor, speeds: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [positions, head_dim]."""
    radians = (positions[:, None].to(speeds.dtype) * speeds).repeat(1, 2)
    return radians.cos().to(dtype), radians.sin().to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x` [heads, positions, head_dim]."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin
