"""Random stand-ins for trained weights and tokenizers. They time like the real ones and say nothing."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from optim.clone import M
from zerostream.weights.checkpoints import Layout, fill, renamed

SEEDED_MODELS = ("seeded", "seeded-1.7b", "seeded-tiny")

_PIECE = re.compile(r" ?[A-Za-z\u00c0-\u052f]{1,8}|\s+|.")
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Values that depend on the name, at a scale that keeps activations near 1. No tensor is constant."""
    values = torch.empty(shape).normal_(generator=_generator(name))
    if len(shape) == 1:
        multiplies = name.endswith(("weight", "cluster_usage"))
        values = 1 + values / 8 if multiplies else values / 16
    elif "embed" in name and len(shape) == 2:
        values /= 4
    else:
        # Convolutions follow one another with no norm between, so they get less than unit gain.
        values *= (1.0 if len(shape) == 2 else 0.6) / math.sqrt(math.prod(shape[1:]))
    return values.to(dtype)


def on_host(module: M, layout: Layout) -> M:
    """Fill a module built on the meta device. torch draws a tensor on one core, so several are drawn at once."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        drawn = {name: pool.submit(tensor, name, shape) for each in layout.values() for name, shape in each.items()}
        return fill(module, layout, lambda name, shape: drawn.pop(name).result())


def on_device(
    build: Callable[[], M], role: str, device: torch.device, dtype: torch.dtype, kept: str | None = None
) -> M:
    """A module too large to draw on the host. It is drawn in BF16, so every precision gets the same weights.

    Each tensor then moves to the device `kept`, if that is given.
    """
    with torch.device("meta"):
        module = build()
    generator = _generator(role, device)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("gamma") or (len(shape) == 1 and name.endswith("weight")):
            mean, deviation = 1.0, 1 / 8
        else:
            mean, deviation = 0.0, 1 / 16 if len(shape) == 1 else 1 / math.sqrt(math.prod(shape[1:]))
        drawn = torch.empty(shape, device=device, dtype=torch.bfloat16)
        return drawn.normal_(mean, deviation, generator=generator).to(kept or device, dtype)

    return fill(module, renamed(module, str), draw)


def _generator(name: str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def encode(text: str, vocabulary: int) -> list[int]:
    """About as many ids as a trained tokenizer would give."""
    return [zlib.crc32(piece.encode()) % vocabulary for piece in _PIECE.findall(text)]


def spell(token: int) -> str:
    """A made-up word that is different for each token."""
    rest, last = divmod(token, len(_SYLLABLES))
    return (spell(rest - 1) if rest else " ") + _SYLLABLES[last]
