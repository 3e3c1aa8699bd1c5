"""Random stand-ins for trained weights and tokenizers. They time like the real ones and say nothing."""

from __future__ import annotations

import math
import re
import zlib

import torch
from torch import Tensor

SEEDED_MODELS = ("seeded", "seeded-1.7b", "seeded-tiny")

_PIECE = re.compile(r" ?[A-Za-z\u00c0-\u052f]{1,8}|\s+|.")
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Values that depend on the name, at a scale that keeps activations near 1. No tensor is constant."""
    values = torch.empty(shape).normal_(generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:
        multiplies = name.endswith(("weight", "cluster_usage"))
        values = 1 + values / 8 if multiplies else values / 16
    elif "embed" in name and len(shape) == 2:
        values /= 4
    else:
        # Convolutions follow one another with no norm between, so they get less than unit gain.
        values *= (1.0 if len(shape) == 2 else 0.6) / math.sqrt(math.prod(shape[1:]))
    return values.to(dtype)


def encode(text: str, vocabulary: int) -> list[int]:
    """About as many ids as a trained tokenizer would give."""
    return [zlib.crc32(piece.encode()) % vocabulary for piece in _PIECE.findall(text)]


def spell(token: int) -> str:
    """A made-up word that is different for each token."""
    rest, last = divmod(token, len(_SYLLABLES))
    return (spell(rest - 1) if rest else " ") + _SYLLABLES[last]
