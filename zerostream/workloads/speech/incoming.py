"""Text that is spoken while it arrives. Its segments and tokens do not depend on how it was cut into pieces."""

from __future__ import annotations

import re
import unicodedata

from zerostream.core.errors import RequestError
from zerostream.core.requests import check_size, checked_text
from zerostream.media.text import LONGEST_SEGMENT, MAX_CHARACTERS, MAX_FILE_BYTES, USUAL_SEGMENT, tidy
from zerostream.workloads.speech.prompt import Encoder

# A segment ends at the first of these places that lies past its size in bytes. None looks further ahead than the next
# word's first letter, so no later text can move it. A short word before a full stop is often an abbreviation.
_CLOSERS = "\"'”’»)」』）"
_ENDS = [
    (USUAL_SEGMENT, re.compile(rf"(?:[!?…]|\S{{4}}\.)[{_CLOSERS}]?(?= [^a-z])|[。！？][{_CLOSERS}]?(?=\w)")),
    (600, re.compile(r"[,;:.](?= .)|[，、；：](?=\w)")),
    (700, re.compile(r".(?= .)")),
    (LONGEST_SEGMENT - 4, re.compile(r"\S(?=\S)")),
]
# The tokenizer never merges across these, so the tokens before one are final.
_SETTLED = re.compile(r".*(?:\S(?= )|[^\W_](?=[，。、！？；：]))")


class IncomingText:
    def __init__(self, encode: Encoder) -> None:
        self.encode, self.ended = encode, False
        self.segments: list[str] = []
        """Those that are complete."""
        self.tokens: list[int] = []
        """What is certain of the segment after them."""
        self._text, self._start = "", 0  # all that is tidy so far, and where the open segment starts in it
        self._held, self._received = "", 0

    def add(self, piece: object) -> None:
        if not isinstance(piece, str):
            raise RequestError(f"A piece of the text must be a string, not {type(piece).__name__}.")
        if self.ended:
            raise RequestError("The text has ended, so nothing more can be added to it.")
        self._received += len(piece)
        if self._received > MAX_FILE_BYTES:
            raise RequestError(f"The text is too long: the limit is {MAX_CHARACTERS:,} characters.")
        held = self._held + piece.replace("\ufeff", "")
        check_size(held, "text", MAX_FILE_BYTES)
        # The last character may yet be given an accent, and the space before it may be a wrapped line's.
        last = next((index for index in reversed(range(len(held))) if _starts_a_character(held[index])), 0)
        ready = held[:last].rstrip()
        self._take(ready)
        self._held = re.sub(
            r"\A\s+", lambda gap: "\n" if len(f".{gap[0]}.".splitlines()) > 1 else " ", held[len(ready) :]
        )
        text = self._text[self._start :]
        if not (self._held[:1].isspace() and text[-1:].isascii() and not text.endswith("-")):
            text = settled[0] if (settled := _SETTLED.match(text)) else ""
        self.tokens = self.encode(text) if text else []

    def end(self) -> None:
        if not self.ended:
            self._take(self._held)
            self.segments.append(checked_text(self._text[self._start :], "text", MAX_CHARACTERS))
            self.tokens, self.ended = [], True

    def _take(self, raw: str) -> None:
        context = self._text[-2:].lstrip()
        if added := tidy(context + raw)[len(context) :]:
            self._text += checked_text(added, "text", MAX_FILE_BYTES)
        if len(self._text) > MAX_CHARACTERS:
            check_size(self._text, "text", MAX_CHARACTERS)
        while (length := _segment_length(self._text[self._start : self._start + 2 * LONGEST_SEGMENT])) is not None:
            self.segments.append(self._text[self._start : self._start + length])
            self._start += length + (self._text[self._start + length] == " ")


def split_as_it_comes(text: str) -> list[str]:
    """The segments of a whole text, as they would be if it were streamed in."""
    incoming = IncomingText(lambda _: [])
    incoming.add(text)
    incoming.end()
    return incoming.segments


def _segment_length(text: str) -> int | None:
    content, ends = text.encode(), []
    for size, pattern in _ENDS:
        if len(content) > size:
            shortest = len(content[:size].decode(errors="ignore"))
            ends += [match.end() for match in pattern.finditer(text) if match.end() >= shortest][:1]
    return min(ends, default=None)


def _starts_a_character(character: str) -> bool:
    """Not a mark, nor the vowel or final consonant of a Hangul syllable."""
    return not (unicodedata.category(character).startswith("M") or "\u1160" <= character <= "\u11ff")
