"""The script: what is said, by whom, and after how long a pause. Making one needs no model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from zerostream.core.errors import RequestError
from zerostream.media.documents.document import Document, Kind
from zerostream.media.documents.typesetting import has_words
from zerostream.media.text import LONGEST_SEGMENT, UNSPACED, split, tidy
from zerostream.media.turns import turns

PAUSES = {
    Kind.ITEM: (0.35, 0.35),
    Kind.PARAGRAPH: (0.6, 0.6),
    Kind.HEADING: (1.2, 0.9),
    Kind.SCENE_BREAK: (1.8, 1.8),
    Kind.CHAPTER: (2.0, 2.0),
}
"""Seconds before and after each kind of block. Where two meet, the longer is taken."""
LONGEST_PAUSE, USUAL_PAUSE = 60.0, 0.6
CHARACTERS_A_SECOND = 15
"""An ordinary reading pace. A Chinese, Japanese or Korean character counts as three."""

PAUSE_MARK = re.compile(
    r"\[pause(?:\s*[:=]|\s+(?=\d))[^\[\]]{0,40}\]|\[pause\]|<break\b[^<>]{0,80}>(?:</break>)?", re.I
)
_LENGTH = re.compile(r"""(?:\[pause\s*[:=]?|time\s*=\s*["'“”]?)\s*(\d*[.,]?\d+)\s*(ms|s|)\s*["'“”\]/>]""", re.I)
_SYLLABLE = re.compile(f"[{UNSPACED}\uac00-\ud7af]")


@dataclass(frozen=True)
class Line:
    """One segment of the script."""

    text: str
    """As it is said, after the pronunciations."""
    written: str
    speaker: str | None = None
    """A name from the cast, or None for the narrator."""
    pause: float = 0.0
    """Seconds of silence before it."""
    chapter: str | None = None
    """The title of the chapter that it starts."""

    @property
    def seconds(self) -> float:
        """About how long it takes to say."""
        return (len(self.text) + 2 * len(_SYLLABLE.findall(self.text))) / CHARACTERS_A_SECOND


@dataclass(frozen=True)
class Chapter:
    number: int
    """From 1."""
    title: str
    lines: range


@dataclass(frozen=True)
class Script:
    lines: tuple[Line, ...]
    speed: float = 1.0
    closing_pause: float = 0.0
    title: str = ""
    author: str = ""
    notes: tuple[str, ...] = ()
    left_out: frozenset[int] = frozenset()
    """The lines of the chapters that were not chosen. They stay, so that the others keep their numbers and sound."""

    @cached_property
    def said(self) -> dict[int, Line]:
        """By index."""
        return {index: line for index, line in enumerate(self.lines) if index not in self.left_out}

    @property
    def silence(self) -> float:
        return sum(line.pause for line in self.said.values()) + self.closing_pause

    @property
    def seconds(self) -> float:
        return self.seconds_of(self.said) + self.closing_pause

    def seconds_of(self, indexes: Iterable[int]) -> float:
        return sum(self.lines[index].seconds / self.speed + self.lines[index].pause for index in indexes)

    @cached_property
    def chapters(self) -> list[Chapter]:
        """They cover every line. What comes before the first, or a text with none, goes under the title."""
        starts = [index for index, line in enumerate(self.lines) if line.chapter or not index]
        return [
            Chapter(number, self.lines[start].chapter or self.title or "Start", range(start, end))
            for number, (start, end) in enumerate(pairwise([*starts, len(self.lines)]), 1)
        ]

    def only(self, chapters: Iterable[range]) -> Script:
        """Those with these numbers, in the book's order."""
        count, wanted = len(self.chapters), list(chapters)
        if missing := [max(each[0], count + 1) for each in wanted if each[-1] > count]:
            raise RequestError(f"There is no chapter {missing[0]}: the last is {count}. See --dry-run.")
        unwanted = (chapter for chapter in self.chapters if not any(chapter.number in each for each in wanted))
        left_out = frozenset(index for chapter in unwanted for index in chapter.lines)
        lines, first = list(self.lines), next(index for index in range(len(self.lines)) if index not in left_out)
        if first:
            lines[first] = replace(lines[first], pause=0.0)
        closing = 0.0 if len(lines) - 1 in left_out else self.closing_pause
        return replace(self, lines=tuple(lines), left_out=left_out, closing_pause=closing)


def plain_script(texts: Iterable[str], speed: float = 1.0) -> Script:
    """For the segments of a plain string, which has no pauses and one voice."""
    return Script(tuple(Line(text, text) for text in texts), speed)


def write_script(
    document: Document,
    language: str = "auto",
    cast: Collection[str] = (),
    pronounce: Callable[[str], str] = str,
    speed: float = 1.0,
) -> Script:
    """A written pause lasts as long as it says, at any speed, and replaces the one that would have fallen there."""
    lines: list[Line] = []
    natural, marked, chapter = 0.0, list[float](), None
    for block in turns(document.blocks, cast):
        before, after = PAUSES[block.kind]
        natural = max(natural, before)
        if block.kind is Kind.CHAPTER:
            chapter = chapter or tidy(block.text) or None
            continue
        for words, mark in zip(PAUSE_MARK.split(block.text), [*PAUSE_MARK.findall(block.text), None], strict=True):
            for written in split(tidy(words), language):
                if has_words(text := pronounce(written)):
                    if len(text.encode()) > 2 * LONGEST_SEGMENT:
                        raise RequestError(f"The pronunciations make the segment {written[:40]!r}… too long to say.")
                    pause = sum(marked) if marked else natural / speed if lines else 0.0
                    lines.append(Line(text, written, block.speaker, round(pause, 3), chapter))
                    natural, marked, chapter = 0.0, [], None
            if mark:
                marked.append(_seconds(mark))
        natural = max(natural, after)
    if not lines:
        raise RequestError("The text is empty: it has no words to say.")
    heard = {line.speaker for line in lines}
    silent = (f"{name} is in the cast, but no line begins with that name." for name in cast if name not in heard)
    script = Script(tuple(lines), speed, sum(marked), document.title, document.author, (*document.notes, *silent))
    if script.silence > 600 + 10 * (script.seconds - script.silence):  # a few bytes could ask for days of it
        raise RequestError(f"The text is nearly all pauses: {script.silence / 60:,.0f} minutes of them.")
    return script


def _seconds(mark: str) -> float:
    if not re.search(r"\d|time|:", mark, re.I):
        return USUAL_PAUSE
    if not (length := _LENGTH.search(mark)):
        raise RequestError(f"The pause {tidy(mark)} has no length that can be read: write it as 2s or 500ms.")
    seconds = float(length[1].replace(",", ".")) / (1000 if length[2].lower() == "ms" else 1)
    if seconds > LONGEST_PAUSE:
        raise RequestError(f"The pause {tidy(mark)} is too long: the limit is {LONGEST_PAUSE:g} s.")
    return seconds
