"""The script: what is said, by whom, and after how long a pause. Making one needs no model."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from zerostream.core.errors import RequestError
from zerostream.media.documents.document import Block, Document, Kind
from zerostream.media.documents.typesetting import ends_sentence, has_words
from zerostream.media.text import LONGEST_SEGMENT, UNSPACED, split, tidy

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
class Script:
    lines: tuple[Line, ...]
    speed: float = 1.0
    closing_pause: float = 0.0
    title: str = ""
    author: str = ""
    notes: tuple[str, ...] = ()

    @property
    def silence(self) -> float:
        return sum(line.pause for line in self.lines) + self.closing_pause

    @property
    def seconds(self) -> float:
        return sum(line.seconds for line in self.lines) / self.speed + self.silence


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
    for block in _turns(document.blocks, cast):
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
    notes = tuple(f"{name} is in the cast, but no line begins with “{name}:”." for name in cast if name not in heard)
    script = Script(tuple(lines), speed, sum(marked), document.title, document.author, notes)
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


def _turns(blocks: Sequence[Block], cast: Collection[str]) -> Iterator[Block]:
    """The blocks, cut where the speaker changes. A turn ends with its line, unless that line was only wrapped."""
    names = {name.casefold(): name for name in cast}
    width = _wrap_width(blocks) if names else math.inf
    waiting = None  # a name that stood alone, above its words
    for block in blocks:
        if block.kind in (Kind.CHAPTER, Kind.SCENE_BREAK):
            yield block
            continue
        usual = names.get((block.speaker or "").casefold())
        turns, last = [(waiting or usual, list[str]())], ""
        for line in block.text.split("\n"):
            name, *words = re.split("[:：]", line, maxsplit=1)
            if words and (speaker := names.get(name.strip().casefold())):
                turns.append((speaker, words))
            elif turns[-1][0] != usual and ends_sentence(last) and len(f"{last} {line.split(' ')[0]}") < 0.8 * width:
                turns.append((usual, [line]))
            else:
                turns[-1][1].append(line)
            last = line
        waiting = None if any(turns[-1][1]) else turns[-1][0]
        yield from (Block(block.kind, "\n".join(lines), speaker) for speaker, lines in turns if any(lines))


def _wrap_width(blocks: Sequence[Block]) -> float:
    pairs = (pair for block in blocks for pair in pairwise(block.text.split("\n")))
    wrapped = [len(line) for line, following in pairs if following[:1].islower() and not ends_sentence(line)]
    return statistics.median(wrapped) if wrapped else math.inf
