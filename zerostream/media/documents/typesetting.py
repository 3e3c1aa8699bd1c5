"""Undoing typesetting: invisible characters, ligatures, footnote marks and the hyphens of wrapped lines."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

from zerostream.core.requests import check_size
from zerostream.media.documents.document import MAX_TEXT_BYTES, Block, Kind
from zerostream.media.documents.numbers import without_marks

# Besides the soft hyphen, PDF viewers and OCR leave these where they know that a word was broken.
_BROKEN_WORD = re.compile(r"[\xad\x02\ufffe][ \t]*\n\s*|(?<=\w)¬[ \t]*\n\s*")
_INVISIBLE = re.compile(
    "\x1b\\[[\\d;]{0,20}m"  # a terminal's colours
    "|[\0-\x08\x0e-\x1b\x7f\xad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff\ufffc\ufffe]"
)
_LETTERS = {code: unicodedata.normalize("NFKC", chr(code)) for code in (0x132, 0x133, 0x17F, *range(0xFB00, 0xFB07))}
_PLAIN = _LETTERS | {0x2010: "-", 0x2011: "-"}
_WRAPPED = re.compile(r"\b([^\W\d_]+)-\n(?=([^\W\d_]+))")
_KEEP_HYPHEN = re.compile(r"well|ill|self|half|non|(twen|thir|for|fif|six|seven|eigh|nine)ty")


def visible(text: str) -> str:
    text = _INVISIBLE.sub("", _BROKEN_WORD.sub("", text)).translate(_PLAIN)
    check_size(text, "document", MAX_TEXT_BYTES)
    return unicodedata.normalize("NFC", text)


def untypeset(blocks: Sequence[Block]) -> list[Block]:
    """A block of signs alone, such as `* * *`, is a scene break."""
    texts = [_lines(without_marks(visible(block.text))) for block in blocks]
    spelling, result = _Spelling(texts), []
    for block, text in zip(blocks, texts, strict=True):
        if block.kind in (Kind.SCENE_BREAK, Kind.CHAPTER) or has_words(text):
            text = _WRAPPED.sub(spelling.mend, text) if "-\n" in text else text
            speaker, *labels = (_lines(visible(name)) for name in (block.speaker or "", *block.labels))
            result.append(Block(block.kind, text, speaker or None, tuple(labels)))
        elif text and block.kind is not Kind.ITEM:
            result.append(Block(Kind.SCENE_BREAK))
    return result


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def ends_sentence(text: str) -> bool:
    return text.rstrip("\"'”’»«)]」』）_* ").endswith(tuple(".!?…。！？"))


def _lines(text: str) -> str:
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))


class _Spelling:
    """Whether a hyphen at a line's end belongs to its word, going by the rest of the document."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    @cached_property
    def words(self) -> set[str]:
        whole = (re.sub(r"\b\w+-\n\w+", " ", text.lower()) for text in self.texts)
        return {word for text in whole for word in re.findall(r"\b(?=(\w+(?:-\w+)?))", text)}

    def mend(self, broken: re.Match[str]) -> str:
        head, tail = broken[1].lower(), broken[2].lower()
        if (joined := head + tail in self.words) != (f"{head}-{tail}" in self.words):
            hyphen = not joined
        else:
            name = broken[2][0].isupper() and not broken[1].isupper()
            chain = broken.string.endswith("-", 0, broken.start()) or broken.string.startswith("-", broken.end(2))
            compound = _KEEP_HYPHEN.fullmatch(head) and tail not in ("ish", "ness", "sense", "way", "being")
            hyphen = bool(name or chain or compound or len(head) == 1)
        return broken[1] + "-" * hyphen
