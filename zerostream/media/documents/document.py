"""What every reader returns."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

MAX_TEXT_BYTES = 20_000_000
"""Of a text file, or of all the pages of an EPUB."""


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


@dataclass(frozen=True)
class Document:
    blocks: list[Block]
    title: str = ""
    author: str = ""
