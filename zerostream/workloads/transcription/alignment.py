"""Word times, from where the checkpoint's alignment heads look while they write each token."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from zerostream.media.subtitles import Word

MEDIAN_WIDTH = 7
_NETWORK = ((0, 5), (0, 3), (1, 6), (2, 4), (0, 1), (3, 5), (2, 6), (2, 3), (3, 6), (4, 5), (1, 4), (1, 3), (3, 4))
"""Exchanges that bring the median of seven to the middle."""
SLOW_SECONDS, LETTER_SECONDS = 1.0, 0.08
UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")
"""Languages that put no spaces between words. Each whole character, or token of several, is given a time."""


def likeness(attention: Iterable[Tensor]) -> Tensor:
    """[tokens, positions], from each layer's [heads, tokens, positions]: standardised, smoothed and averaged."""
    layers, heads = [], 0
    for weights in attention:
        spread, mean = torch.std_mean(weights, 1, keepdim=True, correction=0)
        weights = (weights - mean) / spread.clamp_min(1e-30)
        if weights.shape[2] > MEDIAN_WIDTH // 2:
            weights = _median(F.pad(weights, (MEDIAN_WIDTH // 2,) * 2, "reflect").unfold(2, MEDIAN_WIDTH, 1).unbind(3))
        layers.append(weights.sum(0))
        heads += len(weights)
    return torch.stack(layers).sum(0) / heads


def _median(values: Sequence[Tensor]) -> Tensor:
    """By a sorting network. `torch.median` sorts each of a million short lists by itself, which takes far longer."""
    held = list(values)
    for low, high in _NETWORK:
        held[low], held[high] = torch.minimum(held[low], held[high]), torch.maximum(held[low], held[high])
    return held[MEDIAN_WIDTH // 2]


def warp(scores: NDArray[np.floating]) -> list[int]:
    """Dynamic time warping: where the best path through `scores` [tokens, positions] enters each token's row.

    A row's best totals are its running sum plus the best place to have entered it so far, so no loop runs over time.
    """
    sums = np.cumsum(scores, 1, np.float64)
    before, totals, gains = sums - scores, sums[0], []
    for row in range(1, len(scores)):
        entering = np.concatenate([totals[:1], np.maximum(totals[1:], totals[:-1])]) - before[row]
        gains.append((entering, totals))
        totals = sums[row] + np.maximum.accumulate(entering)
    entries, last = [], scores.shape[1] - 1
    for entering, above in reversed(gains):
        entries.append(entry := int(entering[: last + 1].argmax()))
        last = entry - int(entry > 0 and above[entry - 1] > above[entry])
    return [0, *reversed(entries)]


def tightened(words: Sequence[Word]) -> list[Word]:
    """The path must cover every position, so a segment's first words take in whatever got no words before them.

    Those that are too slow are given the time that their letters take, up to where the last of them ends.
    """
    slow, moved = list(takewhile(lambda word: word.end - word.start > SLOW_SECONDS, words)), list[Word]()
    for word in reversed(slow):
        end = moved[0].start if moved else word.end
        moved.insert(0, Word(max(word.start, end - LETTER_SECONDS * (1 + len(word.text))), end, word.text))
    return [*moved, *words[len(slow) :]]


class WordTokens(NamedTuple):
    text: str
    first: int
    spoken: int
    """The end of its tokens, less any punctuation that follows, which takes the time of the pause."""
    end: int


def split_words(tokens: Sequence[int], decode: Callable[[Sequence[int]], str], spaced: bool) -> list[WordTokens]:
    """Their texts join to that of `tokens`."""
    words: list[WordTokens] = []
    opening = True
    for text, first, end in _characters(tokens, decode):
        silent = all(unicodedata.category(c)[0] in "PZ" for c in text)
        bracket = unicodedata.category(text.strip()[:1] or " ") in ("Ps", "Pi") or text.strip() in '"¿¡'
        opens = (text[:1].isspace() or not spaced) and (bracket or not silent)
        if not words or (opens and not opening):
            words.append(WordTokens(text, first, end, end))
            opening = silent
        else:
            word, opening = words[-1], opening and silent
            words[-1] = WordTokens(word.text + text, word.first, word.spoken if silent else end, end)
    return words


def _characters(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> Iterator[tuple[str, int, int]]:
    """The shortest runs of tokens that make whole characters."""
    first = 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[first:end])
        if not text.endswith("\ufffd") or end == len(tokens):
            yield text, first, end
            first = end
