"""What a caller can ask of Whisper."""

from __future__ import annotations

import os
from argparse import BooleanOptionalAction
from dataclasses import dataclass
from pathlib import Path

from zerostream.core.errors import RequestError
from zerostream.core.parameters import Parameters, parameter, path_parameter, seed_parameter
from zerostream.media import subtitles
from zerostream.media.recordings import FORMATS
from zerostream.workloads.transcription.vocabulary import TASKS

MAX_HOURS = 12
MAX_PROMPT_CHARACTERS, MAX_REFERENCE_CHARACTERS = 2000, 50_000
UPLOAD_SETTING, UPLOAD_MB = "ZEROSTREAM_UPLOAD_MB", 300
"""Two hours of MP3 at its highest rate."""


def upload_limit() -> int:
    """In bytes, for the page and for OpenAI's routes."""
    if not (given := os.environ.get(UPLOAD_SETTING, "").strip() or str(UPLOAD_MB)).isdecimal() or not int(given):
        raise RequestError(f"{UPLOAD_SETTING} must be a whole number of megabytes, not {given[:40]!r}.")
    return int(given) * 10**6


@dataclass(frozen=True)
class TranscriptionParameters(Parameters):
    file: Path | None = parameter(f"A recording of up to {MAX_HOURS} hours: {FORMATS}.", metavar="FILE")
    language: str | None = parameter(
        "A name or a code, such as French or fr. The default, auto, detects it.", limit=40, metavar="L"
    )
    prompt: str | None = parameter("Names and spellings to expect.", limit=MAX_PROMPT_CHARACTERS, metavar="WORDS")
    reference_text: str | None = parameter(
        "The true words, for a word error rate.", limit=MAX_REFERENCE_CHARACTERS, metavar="WORDS"
    )
    temperature: float = parameter("From 0, which is greedy and the default, to 1.", 0.0, metavar="T")
    format: str = parameter("Running text, subtitles, or JSON with every time.", "text", choices=subtitles.FORMATS)
    seed: int | None = seed_parameter()
    task: str | None = parameter("translate writes the words in English.", choices=TASKS, kw_only=True)
    word_times: bool = parameter("Give each word's start and end.", False, kw_only=True)
    vad: bool = parameter(
        "Detect speech, and let Whisper hear nothing else. On by default.",
        True,
        kw_only=True,
        action=BooleanOptionalAction,
    )
    retries: bool = parameter(
        "Try unsure words again, and a window that loops or is unlikely at a higher temperature. On by default.",
        True,
        kw_only=True,
        action=BooleanOptionalAction,
    )
    track: int = parameter("Which audio track to hear, from 1.", 1, kw_only=True, metavar="N")
    path: str = path_parameter()
