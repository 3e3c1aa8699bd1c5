"""What a caller can ask of Whisper."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from zerostream.core.parameters import Parameters, parameter, seed_parameter
from zerostream.media import subtitles
from zerostream.media.recordings import FORMATS

MAX_MINUTES = 30
MAX_PROMPT_CHARACTERS, MAX_REFERENCE_CHARACTERS = 2000, 50_000


@dataclass(frozen=True)
class TranscriptionParameters(Parameters):
    file: Path | None = parameter(f"A recording of up to {MAX_MINUTES} minutes: {FORMATS}.", metavar="FILE")
    language: str | None = parameter(
        "A name or a code, such as French or fr. The default, auto, detects it.", limit=40, metavar="L"
    )
    prompt: str | None = parameter("Names and spellings to expect.", limit=MAX_PROMPT_CHARACTERS, metavar="WORDS")
    reference_text: str | None = parameter(
        "The true words, for a word error rate.", limit=MAX_REFERENCE_CHARACTERS, metavar="WORDS"
    )
    temperature: float = parameter("From 0, which is greedy and the default, to 1.", 0.0, metavar="T")
    format: str = parameter("Running text, or subtitles with their times.", "text", choices=subtitles.FORMATS)
    seed: int | None = seed_parameter()
