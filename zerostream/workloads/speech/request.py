"""A speech request, and the checks that it passes before any GPU time."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from optim import Sampling
from zerostream.core.errors import RequestError
from zerostream.core.requests import Request
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.speech.config import SpeechConfig
from zerostream.workloads.speech.prompt import Direction, Prompt

MAX_INSTRUCTION_CHARACTERS = 500
MAX_SIDE_TOKENS = 500
"""For an instruction or a transcript, which every segment's prompt repeats."""
MAX_ANCHOR_FRAMES = 1200
"""For the first segment of a designed voice, whose frames go into the later prompts."""
CAPACITY = 4096
"""The talker's cache, which holds the prompt and then one row a frame."""

SAMPLING = SpeechConfig.sampling
RAMP = (1, 2, 4, 8, 16)
"""Frames in each chunk, the last size repeating: sound starts at once, and the codec's fixed cost is then shared."""


@dataclass(frozen=True)
class Segment:
    """As much text as is spoken from one prompt."""

    text: str
    tokens: tuple[int, ...]
    cap: int
    """The frames after which the model is taken to have missed its end token."""


@dataclass(frozen=True, kw_only=True)
class SpeechRequest(Request):
    model: str
    direction: Direction
    segments: tuple[Segment, ...]
    language: str
    voice: Voice | None = None
    transcript: tuple[int, ...] = ()
    """The voice's transcript, as tokens."""
    sampling: Sampling
    """For talker and predictor alike, except that the predictor has no repetition penalty."""
    predictor_sampling: Sampling | None = None
    """Where the predictor's differs."""
    segment_frames: int = CAPACITY
    """The checkpoint's own limit for one segment."""
    open_text: bool = False
    """The text is sent in pieces while it is spoken, and `segments` is empty."""
    chunk_frames: tuple[int, ...] = RAMP
    cache_salt: str = ""

    @property
    def cap(self) -> int:
        return sum(segment.cap for segment in self.segments)

    @property
    def prompt(self) -> Prompt:
        """The first segment's."""
        return self.direction.prompt(self.segments[0].tokens, self.transcript, self.voice.frames if self.voice else 0)


def runaway_cap(text_tokens: int, prompt_rows: int, limit: int = CAPACITY) -> int:
    """About twice the frames that a slow speaker needs. The end token can drop out of the top-k and never return."""
    return min(math.ceil(25 * (1.38 + 0.39 * text_tokens)), CAPACITY - prompt_rows - 1, limit)


def checked_name(name: object, known: Mapping[str, object], what: str) -> str:
    """`name` in the spelling of `known`, whatever its case and spacing."""
    said = str(name)[:1000]
    alike = [each for each in known if _plain(each) == _plain(said)]
    if not alike:
        raise RequestError(f"Unknown {what} {said[:40]!r}: choose from {', '.join(known)}.")
    return said.lower() if said.lower() in alike else alike[0]


def _plain(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name.upper().casefold()).replace("_", " ").split()
