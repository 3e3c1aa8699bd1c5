"""What a caller can ask of speech."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerostream.core.parameters import (
    Parameters,
    parameter,
    path_parameter,
    salt_parameter,
    sampling_parameter,
    seed_parameter,
)
from zerostream.media.documents import READERS
from zerostream.media.text import MAX_CHARACTERS
from zerostream.workloads.speech.cloning.clip import FORMATS, MAX_SECONDS, MIN_SECONDS
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.speech.config import LANGUAGES, SPEAKERS

DEFAULT_SPEAKER = "aiden"
RECORDING = f"a recording of {MIN_SECONDS} to {MAX_SECONDS} seconds: {FORMATS}"
TRANSCRIPT = "The recording's exact words, which make the clone closer."
MAX_NAME = 1000


@dataclass(frozen=True)
class SpeechParameters(Parameters):
    text: str = parameter(
        f"What to say, in up to {MAX_CHARACTERS:,} characters.", "", streamed=True, metavar="TEXT", nargs="?"
    )
    speaker: str | None = parameter(
        f"A preset voice: {', '.join(SPEAKERS)}. The default is {DEFAULT_SPEAKER}.", limit=MAX_NAME
    )
    language: str | None = parameter(f"auto, the default, or {', '.join(LANGUAGES)}.", limit=MAX_NAME)
    instruct: str | None = parameter(
        "A description of a voice to design or, with a speaker, how to say the text (1.7B only).", what="instruction"
    )
    max_frames: int | None = parameter("Stop after this many frames of 80 ms.", what="frame limit", metavar="N")
    seed: int | None = seed_parameter()
    temperature: float | None = sampling_parameter("temperature")
    top_k: int | None = sampling_parameter("top_k")
    top_p: float | None = sampling_parameter("top_p")
    repetition_penalty: float | None = sampling_parameter("repetition_penalty")
    model: str | None = parameter(
        "One of the models on offer, such as 1.7B-Base. The default is the first that fits.", limit=MAX_NAME, flag=False
    )
    file: Path | None = parameter(f"A document to say in place of the text: {', '.join(READERS)}.", metavar="FILE")
    reference: Path | None = parameter(
        f"Clone the voice, if you have the right to, in {RECORDING}.", what="recording", metavar="FILE"
    )
    reference_text: str | None = parameter(TRANSCRIPT, what="transcript", metavar="WORDS")
    voice: Path | Voice | None = parameter("A saved voice, in place of a recording.", metavar="F.safetensors")
    stream_text: bool = parameter("Feed the text a token a frame, not all of it first.", False)
    path: str = path_parameter()
    # Only the speech command has flags for these: a comparison would not use them.
    speed: float = parameter("The pace, from 0.25 to 4, at the same pitch.", 1.0, kw_only=True, flag=False)
    cast: dict[str, Any] | str | None = parameter(
        "A preset voice for the lines that begin with each name, as in ANNA=serena.", kw_only=True, flag=False
    )
    say: dict[str, str] | str | None = parameter("Pronunciations, as in Mott=Mot.", kw_only=True, flag=False)
    cache_salt: str = salt_parameter()
