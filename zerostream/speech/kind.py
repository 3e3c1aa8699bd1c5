"""Speech on the command line and in the app."""

from __future__ import annotations

from argparse import ArgumentParser

from zerostream.kind import Kind, add_sampling_flags
from zerostream.speech.config import LANGUAGES, SPEAKERS
from zerostream.speech.request import MAX_CHARACTERS
from zerostream.speech.workload import DEFAULT_MODEL, DEFAULT_SPEAKER, Speech


class SpeechKind(Kind):
    create, default_model, purpose, file = Speech, DEFAULT_MODEL, "speak a text into a WAV file", "F.wav"

    def add_flags(self, parser: ArgumentParser) -> None:
        parser.add_argument("text", metavar="TEXT", help=f"what to say, up to {MAX_CHARACTERS:,} characters")
        parser.add_argument("--speaker", help=f"{', '.join(SPEAKERS)} (default: {DEFAULT_SPEAKER})")
        parser.add_argument("--language", help=f"auto (the default), {', '.join(LANGUAGES)}")
        parser.add_argument("--instruct", help="how to say it (1.7B only)")
        parser.add_argument("--max-frames", type=int, metavar="N", help="stop after N frames of 80 ms")
        add_sampling_flags(parser)
