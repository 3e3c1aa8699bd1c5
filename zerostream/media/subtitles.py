"""A transcript's segments, and how they are written: as running text, SubRip or WebVTT."""

from __future__ import annotations

import html
from dataclasses import dataclass

FORMATS = ("text", "srt", "vtt")
HEADERS = {"vtt": "WEBVTT\n\n"}


@dataclass(frozen=True)
class TranscriptSegment:
    number: int
    """From 1."""
    start: float
    end: float
    text: str
    """As Whisper wrote it, with the space that comes before it."""

    def written(self, format: str) -> str:
        if format == "text":
            return self.text if self.number > 1 else self.text.lstrip()
        span, line = f"{_time(self.start)} --> {_time(self.end)}", " ".join(self.text.split())
        if format == "vtt":
            return f"{span}\n{html.escape(line, quote=False)}\n\n"
        return f"{self.number}\n{span.replace('.', ',')}\n{line}\n\n"


def _time(seconds: float) -> str:
    minutes, ms = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{ms / 1000:06.3f}"
