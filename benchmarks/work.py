"""The work that every contender does, and the stopwatch that they share."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs far away into the quiet green forest."
FRAMES = 125  # 10 s of speech
PROMPT_TOKENS, TOKENS = 32, 256
SCENE = "A red fox trots through fresh snow in a birch forest at dawn, as the camera follows alongside."
BLOCKS, FILLING_BLOCKS = 14, 6
"""Video's rate is taken after the window has filled."""

Row = dict[str, Any]
Measure = Callable[[], list[Row]]
"""A contender returns this once it is warm. It is called when the GPU is otherwise idle."""


def timed(stream: Callable[[], Iterable[float]], runs: int, skip: int = 0) -> Row:
    """`stream` yields the amount in each chunk as it reaches the caller. Gives medians over `runs`.

    The rate covers the whole run, prompt and first chunk included, unless the first `skip` chunks are left out.
    """
    firsts, rates = [], []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        arrivals = [(time.perf_counter() - start, amount) for amount in stream()]
        since = arrivals[skip - 1][0] if skip else 0.0
        firsts.append(arrivals[0][0] * 1e3)
        rates.append(sum(amount for _, amount in arrivals[skip:]) / (arrivals[-1][0] - since))
    return {"rate": round(statistics.median(rates), 2), "first_ms": round(statistics.median(firsts), 1)}
