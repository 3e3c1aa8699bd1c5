"""A transcript's segments and words, and how they are written: as running text, SubRip, WebVTT or JSON."""

from __future__ import annotations

import html
import json
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

FORMATS = ("text", "srt", "vtt", "json")
SUBTITLES = ("srt", "vtt")
HEADERS = {"vtt": "WEBVTT\n\n", "json": '{"segments": ['}
LINE_WIDTH, CUE_SECONDS = 42, 7.0
"""What broadcasters allow a line, in narrow characters, and a cue of two lines."""
PAUSE_SECONDS = 1.0
"""A cue ends at a pause as long as this."""
_CLAUSE_ENDS = tuple(".,;:?!…。，、；：？！،؟।")


@dataclass(frozen=True)
class Word:
    start: float
    end: float
    text: str
    """With its punctuation, and the space that comes before it."""


@dataclass(frozen=True)
class TranscriptSegment:
    number: int
    """From 1."""
    start: float
    end: float
    text: str
    """As Whisper wrote it, with the space that comes before it."""
    words: tuple[Word, ...] = ()
    """Where word times were asked for, or subtitles need them."""
    tokens: tuple[int, ...] = ()
    seek: int = 0
    """Where its window begins, in hundredths of a second. This and the rest are the whole window's."""
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "words": [asdict(word) for word in self.words], "tokens": list(self.tokens)}

    def written(self, format: str, first_cue: int | None = None) -> str:
        """SubRip numbers its cues from `first_cue`, or from the segment's own number."""
        if format == "text":
            return self.text if self.number > 1 else self.text.lstrip()
        if format == "json":
            return f"{',' * (self.number > 1)}\n{json.dumps(self.to_json(), ensure_ascii=False)}"
        return "".join(cue.written(format, number) for number, cue in enumerate(self.cues(), first_cue or self.number))

    def cues(self) -> list[SubtitleCue]:
        if not self.words:
            return [SubtitleCue(self.start, self.end, " ".join(self.text.split()))]
        return [SubtitleCue(words[0].start, words[-1].end, "\n".join(_lines(words))) for words in _divided(self.words)]


@dataclass(frozen=True)
class SubtitleCue:
    start: float
    end: float
    text: str

    def written(self, format: str, number: int) -> str:
        span = f"{_time(self.start)} --> {_time(self.end)}"
        if format == "vtt":
            return f"{span}\n{html.escape(self.text, quote=False)}\n\n"
        return f"{number}\n{span.replace('.', ',')}\n{self.text}\n\n"


def footer(format: str, whole: dict[str, Any]) -> str:
    """What follows the last segment. JSON adds the fields of `whole`."""
    return f"\n], {json.dumps(whole, ensure_ascii=False)[1:]}" if format == "json" else ""


def _divided(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Into cues of about one size: at the longest pause, or else at the end of a clause if one is near."""
    pause, at = max(((words[at].start - words[at - 1].end, at) for at in range(1, len(words))), default=(0.0, 0))
    seconds, width = words[-1].end - words[0].start, _width(words)
    fits = seconds <= CUE_SECONDS and width <= 2 * LINE_WIDTH and max(map(_columns, _lines(words))) <= LINE_WIDTH
    if pause < PAUSE_SECONDS:
        if fits or len(words) == 1:
            yield words
            return
        cues = max(2, math.ceil(width / (2 * LINE_WIDTH)), math.ceil(seconds / CUE_SECONDS))
        at = min(range(1, len(words)), key=lambda at: _miss(words[:at], width * (cues // 2) / cues, LINE_WIDTH / 2))
    yield from _divided(words[:at])
    yield from _divided(words[at:])


def _lines(words: Sequence[Word]) -> list[str]:
    if (width := _width(words)) <= LINE_WIDTH or len(words) == 1:
        return [_joined(words)]

    def cost(at: int) -> tuple[bool, float]:
        return max(_width(words[:at]), _width(words[at:])) > LINE_WIDTH, _miss(words[:at], width / 2, LINE_WIDTH / 5)

    at = min(range(1, len(words)), key=cost)
    return [_joined(words[:at]), _joined(words[at:])]


def _miss(words: Sequence[Word], width: float, allowance: float) -> float:
    """How far `words` are from having `width`, less `allowance` if they end a clause."""
    return abs(_width(words) - width) - allowance * words[-1].text.rstrip("\"'”’»)").endswith(_CLAUSE_ENDS)


def _joined(words: Sequence[Word]) -> str:
    return " ".join("".join(word.text for word in words).split())


def _width(words: Sequence[Word]) -> int:
    return _columns(_joined(words))


def _columns(line: str) -> int:
    if line.isascii():
        return len(line)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in line if unicodedata.category(c) != "Mn")


def _time(seconds: float) -> str:
    minutes, ms = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{ms / 1000:06.3f}"
