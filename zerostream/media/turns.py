"""Who says what in a play: finding the names of a cast where they head their words."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from zerostream.media.documents.document import Block, Kind
from zerostream.media.documents.typesetting import ends_sentence

_DIRECTION = r"(?:[(（][^()（）]{0,120}[)）]|\[(?!pause)[^\[\]]{0,120}\])"


@dataclass(frozen=True)
class _Heading:
    """A name at the start of a line."""

    speaker: str
    words: str
    """The rest of the line. If there is none, the name stands above its words."""


class _Cast:
    def __init__(self, names: Collection[str]) -> None:
        self._names = sorted(names, key=len, reverse=True)
        choices = "|".join(f"({re.escape(name)})" for name in self._names)
        self._start = re.compile(
            rf"\s*(?:{choices})(?!\w)(?P<manner>[.,]?\s*{_DIRECTION})?\s*(?P<stop>[:：]|\.?\s*(?:[—–]|--?(?=\s))|\.|,|)\s*",
            re.IGNORECASE,
        )

    def named(self, text: str | None) -> str | None:
        """Who it is, if the text is no more than a name."""
        found = self._start.fullmatch(text or "")
        return self._who(found)[0] if found else None

    def heading(self, line: str, block: Block, fresh: bool) -> _Heading | None:
        """Only a colon marks a speaker anywhere. Other ways need a `fresh` line: one that was not merely wrapped."""
        if not (found := self._start.match(line)):
            return None
        (speaker, written), words, stop = self._who(found), line[found.end() :], found["stop"]
        labelled = any(line.startswith(label) and self.named(label) for label in block.labels)
        if words:
            plain = written.isupper() and stop != "," and bool(stop or found["manner"]) and not words[0].islower()
        else:
            plain = block.kind is not Kind.ITEM and (written.isupper() or (not stop and block.kind is Kind.PARAGRAPH))
        return _Heading(speaker, words) if stop in (":", "：") or labelled or (fresh and plain) else None

    def _who(self, found: re.Match[str]) -> tuple[str, str]:
        return next((name, written) for name, written in zip(self._names, found.groups(), strict=False) if written)


def turns(blocks: Sequence[Block], names: Collection[str]) -> Iterator[Block]:
    """The blocks, cut where the speaker changes, and without the names.

    A turn ends with its line, unless that line was only wrapped. One whose name stands above it ends with its
    paragraph. A name with no words to follow, as in a list of the characters, is said by the narrator.
    """
    if not names:
        yield from (Block(block.kind, block.text) for block in blocks)
        return
    cast, width = _Cast(names), _wrap_width(blocks)
    above: tuple[str, Block] | None = None  # a name that awaits its words, and its line
    for previous, block in pairwise([Block(Kind.SCENE_BREAK), *blocks]):
        titles = block.kind is Kind.HEADING and previous.kind is Kind.CHAPTER
        if block.kind in (Kind.CHAPTER, Kind.SCENE_BREAK) or (titles and cast.named(block.text)):
            yield from [above[1], block] if above else [block]
            above = None
            continue
        usual = speaker = cast.named(block.speaker)
        said, last, to_the_end = list[str](), "", False
        for line in block.text.split("\n"):
            ended = ends_sentence(last) and len(f"{last} {line.split(' ')[0]}") < 0.8 * width
            heading = cast.heading(line, block, fresh=not last or bool(above) or ends_sentence(last) or line.isupper())
            if said and (heading or (speaker != usual and ended and not to_the_end)):
                yield Block(block.kind, "\n".join(said), speaker)
                said, speaker = [], usual
            if heading:
                if above:
                    yield above[1]
                above = None if heading.words else (heading.speaker, Block(block.kind, line))
                speaker, to_the_end = heading.speaker, False
                said += filter(None, [heading.words])
            elif not (above and re.fullmatch(_DIRECTION, line)):
                if above:
                    speaker, above, to_the_end = above[0], None, True
                said.append(line)
            last = line
        if said:
            yield Block(block.kind, "\n".join(said), speaker)
    if above:
        yield above[1]


def _wrap_width(blocks: Sequence[Block]) -> float:
    pairs = (pair for block in blocks for pair in pairwise(block.text.split("\n")))
    wrapped = [len(line) for line, following in pairs if following[:1].islower() and not ends_sentence(line)]
    return statistics.median(wrapped) if wrapped else math.inf
