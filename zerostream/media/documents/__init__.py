"""Documents, read as a narrator would read them: the words and their structure, and none of the markup."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from zerostream.core.errors import RequestError
from zerostream.media.documents.document import Document
from zerostream.media.documents.typesetting import untypeset

MAX_DOCUMENT_CHARACTERS = 4_000_000
READERS = {".txt": "plain", ".md": "markdown", ".srt": "subtitles", ".vtt": "subtitles", ".epub": "epub"}
"""The module that reads each kind. It is imported, with its parser, when first needed."""
_ALSO = {"": "plain", ".text": "plain", ".markdown": "markdown"}  # a pipe has no suffix


def read_document(path: Path, limit: int = MAX_DOCUMENT_CHARACTERS) -> Document:
    document: Document = _reader(path).read(path)
    blocks = untypeset(document.blocks)
    if (length := sum(len(block.text) for block in blocks)) > limit:
        raise RequestError(f"The document is too long: {length:,} characters, and the limit is {limit:,}.")
    return replace(document, blocks=blocks)


def read_cover(path: Path) -> bytes | None:
    """The picture that the document has for a cover. It may lie in another file, so this is not for a visitor's."""
    reader = _reader(path)
    return reader.cover(path) if hasattr(reader, "cover") else None


def _reader(path: Path) -> ModuleType:
    if (reader := (READERS | _ALSO).get(path.suffix.lower())) is None:
        raise RequestError(f"A {path.suffix[:20]} file cannot be narrated: use {', '.join(READERS)}.")
    return import_module(f"{__name__}.{reader}")
