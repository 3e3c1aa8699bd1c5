"""Plain text, whose structure is only in its layout."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from zerostream.media.documents.document import MAX_TEXT_BYTES, Block, Document, Kind
from zerostream.media.documents.numbers import without_line_numbers
from zerostream.media.documents.typesetting import ends_sentence, has_words, visible
from zerostream.media.text import read_text

WIDEST_WRAP = 130
"""With lines longer than this, a file is not wrapped, and each line is a paragraph."""

_PAGE_NUMBER = re.compile(r"(?m)^[ \t]*\d{1,4}[ \t]*\n\n{0,3}(?=\f)|(?<=\f)\d{1,4}[ \t]*$")
_BULLET = re.compile(r"[•◦▪‣●]\s*|[-*]\s+")
_EMPHASIS = re.compile(r"\b_(?=\S)([^_]{1,500})(?<=\S)_\b")
_LABEL = re.compile(r"(?m)^_([^_\n]{1,120}?)(?:\._|_\.)")
_NUMBER = r"\d+|[IVXLC]+|(?i:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+ty(-\w+)?)"
_CHAPTER = re.compile(
    rf"(?=.{{1,80}}$)((?i:chapter|part|book|chapitre|kapitel|cap[ií]tulo|capitolo|глава) ({_NUMBER})(\W*$|[.:]? [^a-z])"
    r"|(?i:prologue|epilogue|preface|introduction|afterword)\W*$|第[\d一二三四五六七八九十百千]+[章回])"
)


def read(path: Path) -> Document:
    return Document(list(blocks(read_text(path, MAX_TEXT_BYTES))))


def blocks(text: str) -> Iterator[Block]:
    text = _PAGE_NUMBER.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    text = without_line_numbers(re.sub(r"\n{0,4}\f\n*", "\n", text))
    for lines in _paragraphs([" ".join(line.split()) for line in text.replace("\u2029", "\n\n").splitlines()]):
        marked = visible("\n".join(lines))
        words = _EMPHASIS.sub(r"\1", marked)
        if _CHAPTER.match(words):
            yield from (Block(Kind.CHAPTER, words), Block(Kind.HEADING, words))
        elif (bullet := _BULLET.match(words)) and has_words(words):
            yield Block(Kind.ITEM, words[bullet.end() :])
        else:
            yield Block(Kind.PARAGRAPH, words, labels=tuple(_LABEL.findall(marked)))


def _paragraphs(lines: list[str]) -> Iterator[list[str]]:
    lengths = sorted(len(line) for line in lines if line)
    width = lengths[len(lengths) * 95 // 100] if lengths else 0  # an address or a table may stick out
    gathered: list[str] = []
    blank = False
    for line in lines:
        if line and gathered and _parted(gathered, line, blank, width):
            yield gathered
            gathered = []
        blank = not line
        if line:
            gathered.append(line)
    if gathered:
        yield gathered


def _parted(gathered: list[str], line: str, blank: bool, width: int) -> bool:
    """Whether `line` starts a paragraph, or only carries on where the last was wrapped."""
    last = gathered[-1]
    ended, bullet = ends_sentence(last), _BULLET.match(line)
    if not ended and line[0].islower() and has_words(last):
        return False  # even over a blank line, as at the foot of a page
    if blank or width > WIDEST_WRAP or (bullet and (ended or last.endswith(":") or _BULLET.match(gathered[0]))):
        return True
    # Letters differ in width, so only a line that stops well short was ended on purpose.
    short = len(last) + 1 + len(line.split()[0]) < 0.8 * width
    return short and bool(ended or len(gathered) == 1 or bullet or not has_words(line))
