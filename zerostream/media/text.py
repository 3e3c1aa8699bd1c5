"""From a text of any length to the segments that are spoken one after another."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from zerostream.core.errors import RequestError
from zerostream.core.requests import checked_text, has_runaway_marks
from zerostream.media.files import read_small

MAX_CHARACTERS = 20_000
MAX_FILE_BYTES = 1_000_000

# In UTF-8 bytes, which follow speaking time across scripts far better than characters do, and bound the tokens.
USUAL_SEGMENT, LONGEST_SEGMENT, FRAGMENT = 400, 800, 40

LANGUAGE_CODES = {
    **{"chinese": "zh", "english": "en", "french": "fr", "german": "de", "italian": "it"},
    **{"japanese": "ja", "korean": "ko", "portuguese": "pt", "russian": "ru", "spanish": "es"},
}
UNSPACED = "\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f"
"""Chinese and Japanese characters and punctuation, as the inside of a regular expression's class."""

# A line that was wrapped inside Chinese or Japanese, or after a word's hyphen, had no space there.
_SEAMLESS_BREAK = re.compile(rf"(?<=[{UNSPACED}])\n(?=[^ -~])|(?<=[^ -~])\n(?=[{UNSPACED}])|(?<=\w-)\n(?=\w)")
# Where to break a sentence that is too long, from best to worst: clauses, words, characters.
_BREAKS = (r"(?<=[,;:] )|(?<=[，、；：])", r"(?<= )", r"(?<=.)")


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    content = read_small(path, "text file", limit)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RequestError(f"The text file is not UTF-8 (see line {line}): save it as UTF-8 plain text.") from error
    if "\0" in text:
        raise RequestError("The text file is not UTF-8 (it holds zero bytes): save it as UTF-8 plain text.")
    return text


def tidy(text: str) -> str:
    """One line with single spaces, so that a text sounds the same however it was laid out."""
    text = unicodedata.normalize("NFC", text.replace("\ufeff", ""))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return _SEAMLESS_BREAK.sub("", "\n".join(filter(None, lines))).replace("\n", " ")


def checked_words(text: object, what: str, limit: int) -> str:
    """`text`, tidied. Its layout does not count towards the limit."""
    if isinstance(text, str) and len(text) <= MAX_FILE_BYTES and not has_runaway_marks(text):
        text = tidy(text)
    return checked_text(text, what, limit)


def split(text: str, language: str = "auto") -> list[str]:
    """Whole sentences of a tidy text, gathered into segments."""
    if _size(text) <= USUAL_SEGMENT:
        return [text]
    segments = [""]
    for piece in (piece for sentence in _sentences(text, language) for piece in _pieces(sentence)):
        sizes = _size(segments[-1]), _size(piece)
        # A few words on their own are spoken badly, so they may overfill a segment.
        if sum(sizes) <= (LONGEST_SEGMENT if min(sizes) < FRAGMENT else USUAL_SEGMENT):
            segments[-1] += piece
        else:
            segments.append(piece)
    return [segment.strip() for segment in segments if segment.strip()]


def _sentences(text: str, language: str) -> Iterator[str]:
    """Slices of `text` itself: the segmenter only says where to cut, so it cannot lose a character."""
    import sentencex

    start = 0
    for sentence in sentencex.get_sentence_boundaries(LANGUAGE_CODES.get(language, "en"), text)[:-1]:
        end = max(start, sentence["end_index"])
        yield text[start:end]
        start = end
    yield text[start:]


def _pieces(text: str, level: int = 0) -> Iterator[str]:
    if _size(text) <= (USUAL_SEGMENT if level else LONGEST_SEGMENT):
        yield text
        return
    gathered = ""
    for piece in (piece for part in re.split(_BREAKS[level], text) for piece in _pieces(part, level + 1)):
        if _size(gathered + piece) > USUAL_SEGMENT:
            yield gathered
            gathered = ""
        gathered += piece
    yield gathered


def _size(text: str) -> int:
    return len(text.encode())
