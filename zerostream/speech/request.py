"""A speech request, and the checks that it passes before any GPU time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from optim import Sampling
from zerostream.errors import RequestError
from zerostream.speech.prompt import Prompt
from zerostream.workload import Request

MAX_CHARACTERS = 1000
MAX_INSTRUCTION_CHARACTERS = 500
MAX_PROMPT_ROWS = 900
"""Leaves room for about four frames a token, the pace of ordinary speech."""
CAPACITY = 4096
"""The talker's cache, which holds the prompt and then one row a frame."""

SAMPLING = Sampling(temperature=0.9, top_k=50, top_p=1.0, repetition_penalty=1.05)
RAMP = (1, 2, 4, 8, 16)
"""Frames in each chunk, the last size repeating: sound starts at once, and the codec's fixed cost is then shared."""


@dataclass(frozen=True, kw_only=True)
class SpeechRequest(Request):
    prompt: Prompt
    sampling: Sampling
    """For talker and predictor alike, except that the predictor has no repetition penalty."""
    cap: int
    """The frames after which the model is taken to have missed its end token."""
    chunk_frames: tuple[int, ...] = RAMP


def runaway_cap(text_tokens: int, prompt_rows: int) -> int:
    """About twice the frames that a slow speaker needs. The end token can drop out of the top-k and never return."""
    return min(math.ceil(25 * (1.38 + 0.39 * text_tokens)), CAPACITY - prompt_rows - 1)


def checked_name(name: object, known: Mapping[str, object], what: str) -> str:
    """`name` in the spelling of `known`, whatever its case and spacing."""
    key = str(name).strip().lower().replace(" ", "_")
    if key not in known:
        raise RequestError(f"Unknown {what} {str(name)[:40]!r}: choose from {', '.join(known)}.")
    return key
