"""The cast and the pronunciations, as a user gives them. Only a `Path` is ever opened: a string may be a visitor's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zerostream.core.errors import RequestError
from zerostream.core.requests import checked_text
from zerostream.media.documents.typesetting import visible
from zerostream.media.text import UNSPACED, read_text, tidy

Entry = str | Path | tuple[str, str | Path]
Entries = Mapping[str, str | Path] | Iterable[Entry] | str | Path | None
"""A mapping, pairs, or lines of the form NAME=VALUE, in strings or in files."""

MAX_CAST, MAX_PRONUNCIATIONS, MAX_ENTRY_CHARACTERS = 100, 10_000, 200
_LETTER = rf"[^\W{UNSPACED}]"
_WORD = re.compile(rf"{_LETTER}+|\S")


def read_cast(entries: Entries) -> dict[str, str | Path]:
    """For each name, a preset or the file of a saved voice."""
    cast: dict[str, str | Path] = {}
    for name, voice in _pairs(entries, "cast", "ANNA=serena", MAX_CAST):
        name = name.rstrip(":")
        if any(name.casefold() == other.casefold() for other in cast):
            raise RequestError(f"{name!r} is in the cast twice.")
        cast[name] = voice
    return cast


class Pronunciations:
    """Replaces whole words and phrases, the longest first, and never what a replacement put in.

    An entry in lower case matches any case. Any other matches as it is written, and in capitals.
    """

    def __init__(self, entries: Entries) -> None:
        self._tree: dict[str, Any] = {}
        """A level for each word, whatever its case. Under "" are the entries that end there, in their spellings."""
        for written, said in _pairs(entries, "pronunciation", "Mott=Mot", MAX_PRONUNCIATIONS):
            written, node = written.replace("’", "'"), self._tree
            for word in _WORD.findall(written):
                node = node.setdefault(word.upper().lower(), {})
            as_written, in_capitals = node.setdefault("", ({}, {}))
            as_written[written] = str(said)
            in_capitals.setdefault(written.upper(), str(said))

    def __bool__(self) -> bool:
        return bool(self._tree)

    def __call__(self, text: str) -> str:
        if not self:
            return text
        pieces, done, plain = [], 0, text.replace("’", "'")
        words = [(word.start(), word.end(), word[0].upper().lower()) for word in _WORD.finditer(plain)]
        for first, (start, _, _) in enumerate(words):
            node, longest = self._tree, None
            for index in range(first, len(words) if start >= done else first):
                if not (node := node.get(words[index][2], {})):
                    break
                if "" in node and (said := _said(plain[start : words[index][1]], *node[""])) is not None:
                    longest = words[index][1], said
            if longest:
                pieces += [text[done:start], longest[1]]
                done = longest[0]
        return " ".join("".join([*pieces, text[done:]]).split())


def _said(found: str, as_written: dict[str, str], in_capitals: dict[str, str]) -> str | None:
    return as_written.get(found, in_capitals.get(found, as_written.get(found.lower())))


def _pairs(entries: Entries, what: str, example: str, limit: int) -> list[tuple[str, str | Path]]:
    def clean(text: object) -> str:
        return "" if text == "" else tidy(visible(checked_text(text, f"{what} entry", MAX_ENTRY_CHARACTERS)))

    given = entries.items() if isinstance(entries, Mapping) else _split(entries or (), what, example)
    pairs = [(clean(name), value if isinstance(value, Path) else clean(value)) for name, value in given]
    if not all(name for name, _ in pairs):
        raise RequestError(f"A {what} entry has nothing before its '=': write it as {example}.")
    if len(pairs) > limit:
        raise RequestError(f"There are {len(pairs):,} {what} entries, and the limit is {limit:,}.")
    return pairs


def _split(entries: Iterable[Entry] | str | Path, what: str, example: str) -> Iterator[tuple[str, str | Path]]:
    for entry in [entries] if isinstance(entries, str | Path) or not isinstance(entries, Iterable) else entries:
        if isinstance(entry, tuple):
            yield entry
            continue
        for number, line in enumerate((read_text(entry) if isinstance(entry, Path) else str(entry)).splitlines(), 1):
            name, equals, value = (part.strip() for part in line.partition("="))
            if re.match(r"#(\s|$)", name) or not (name or equals):
                continue
            if not equals:
                where = f" (line {number} of {entry.name})" if isinstance(entry, Path) else ""
                raise RequestError(f"The {what} entry {name[:40]!r}{where} has no '=': write it as {example}.")
            yield name, value
