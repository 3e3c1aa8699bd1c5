"""What every reader returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

MAX_TEXT_BYTES = 20_000_000
"""Of a text file, or of all the pages of an EPUB."""
MAX_COVER_BYTES = 15_000_000
"""A FLAC file has room for no more."""


class Kind(Enum):
    HEADING = auto()
    PARAGRAPH = auto()
    ITEM = auto()
    """Of a list, or a table's row."""
    SCENE_BREAK = auto()
    CHAPTER = auto()
    """A chapter starts here. The text is its title, which is not spoken."""


@dataclass(frozen=True)
class Block:
    kind: Kind
    text: str = ""
    """With its line breaks, since a line may begin with a speaker's name."""
    speaker: str | None = None
    """Who says it, where the format has a place for that."""
    labels: tuple[str, ...] = ()
    """What starts some of its lines and is set off from them, in bold or in a cell, as a speaker's name may be."""


@dataclass(frozen=True)
class Document:
    blocks: list[Block]
    title: str = ""
    author: str = ""
    notes: tuple[str, ...] = ()
    """What was left out or could not be used, beyond what always is."""


def left_out_notes(parts: Mapping[str, Sequence[str]]) -> list[str]:
    """From the texts of the parts that were not said, by cause."""
    notes = []
    for cause, texts in parts.items():
        places = f"in {len(texts):,} places, first at" if len(texts) > 1 else "at"
        notes.append(f"Left out: {cause}, {places} “{' '.join(texts[0].split())[:40]}”.")
    return notes
