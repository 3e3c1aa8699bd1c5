"""HTML: an EPUB's pages, and what Markdown becomes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bs4 import BeautifulSoup, NavigableString, PageElement, Tag

from zerostream.media.documents import numbers
from zerostream.media.documents.document import Block, Kind
from zerostream.media.documents.typesetting import has_words
from zerostream.media.documents.unspoken import LISTED, why_unspoken

LOST_INITIAL = "a picture that seems to be a word's first letter"
LONGEST_LABEL, LONGEST_SCRIPT = 120, 20

_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_KINDS = {
    **dict.fromkeys(_HEADINGS, Kind.HEADING),
    **dict.fromkeys(("li", "tr", "dt", "dd"), Kind.ITEM),
    **dict.fromkeys(
        ("p", "div", "blockquote", "section", "article", "aside", "header", "footer", "figure", "figcaption"),
        Kind.PARAGRAPH,
    ),
    **dict.fromkeys(("ul", "ol", "dl", "table", "caption", "pre", "address", "center", "summary"), Kind.PARAGRAPH),
}
_CELLS = ("td", "th")
_SET_OFF = ("b", "strong", "i", "em", "span", "cite", "small")
_PERSONA = re.compile(r"persona|speaker|character", re.IGNORECASE)
_RAISED = re.compile(r"vertical-align\s*:\s*super|\bsup(er(script)?)?\b", re.IGNORECASE)
_LOWERED = re.compile(r"\bsub(script)?(?![\w-])", re.IGNORECASE)
_LETTER = re.compile(r"\[?(?i:(?:illustration|drop[- ]?cap|initial|capital|letter):? )*([“‘\"'«¿¡]?[^\W\d_])\]?")
_CLASS_RULE = re.compile(r"\w*\.([\w-]+)")
_PLACING = re.compile(r"(?:vertical-align|float|position)\s*:[^;]*", re.IGNORECASE)


def parse(content: str | bytes) -> BeautifulSoup:
    """Python's own parser is the one that understands XHTML's `<a/>`, and also forgives HTML."""
    return BeautifulSoup(content, "html.parser", multi_valued_attributes=None)


def placings(stylesheet: str) -> dict[str, str]:
    """By class, the declarations that take text off its line. Converters give such classes names like `calibre7`."""
    found = defaultdict[str, str](str)
    for rule in stylesheet.split("}"):
        selectors, _, body = rule.rpartition("{")
        for selector in selectors.rpartition("{")[2].rpartition("*/")[2].split(","):
            if (named := _CLASS_RULE.fullmatch(selector.strip())) and (declared := _PLACING.findall(body)):
                found[named[1]] += ";".join(["", *declared])
    return dict(found)


def apply_placings(page: Tag, by_class: Mapping[str, str]) -> None:
    for tag in page.find_all(class_=True) if by_class else ():
        if declared := "".join(by_class.get(name, "") for name in str(tag["class"]).split()):
            tag["style"] = f"{tag.get('style', '')}{declared}"


def chapters_at_headings(page: Tag) -> dict[str, str]:
    """For a document with no table of contents. A lone heading above all others is its title, and not their level."""
    levels = [found for name in _HEADINGS if (found := page.find_all(name))]
    chapters: dict[str, str] = {}
    for heading in (heading for level in levels[: 2 if levels and len(levels[0]) == 1 else 1] for heading in level):
        heading["id"] = name = f"chapter {len(chapters)}"
        chapters[name] = " ".join(block.text for block in Reader().blocks(heading, {}))
    return chapters


class _Open(NamedTuple):
    """An element that is being read."""

    children: Iterator[PageElement]
    kind: Kind
    is_block: bool
    speaker: str | None


class Reader:
    def __init__(self) -> None:
        self.left_out = defaultdict[str, list[str]](list)
        """By cause, the text of each part that was passed over, though a reader might expect to hear it."""
        self._words: list[str] = []
        self._labels: list[str] = []
        self._letter, self._letter_apart = "", False

    def blocks(self, page: Tag, chapters: Mapping[str, str]) -> Iterator[Block]:
        """`chapters` gives the title of the chapter that starts at each of some ids."""
        # Not recursion: unclosed tags nest without limit.
        stack = [_Open(iter(page.children), Kind.PARAGRAPH, True, None)]
        while stack:
            node = next((outer := stack[-1]).children, None)
            if node is None:
                if stack.pop().is_block:
                    yield from self._flush(outer)
            elif type(node) is NavigableString:  # its subclasses are comments and declarations
                self._add(node)
            elif isinstance(node, Tag):
                if not (unspoken := why_unspoken(node)) and (node.name in _KINDS or node.name == "hr"):
                    yield from self._flush(outer)
                if title := chapters.get(str(node.get("id") or node.get("name"))):
                    yield Block(Kind.CHAPTER, title)
                if unspoken:
                    if unspoken != LISTED and has_words(text := node.get_text()):
                        self.left_out[unspoken].append(text)
                elif node.name == "hr":
                    yield Block(Kind.SCENE_BREAK)
                elif self._enter(node):
                    kind = outer.kind if node.name in ("p", "div") else _KINDS.get(node.name, outer.kind)
                    stack.append(_Open(iter(node.children), kind, node.name in _KINDS, _speaker(node) or outer.speaker))

    @property
    def _before(self) -> str:
        return "".join(self._words[-8:])[-40:]

    def _flush(self, within: _Open) -> Iterator[Block]:
        if text := "".join(self._words).strip():
            text = re.sub(r"(?<=\S) +(?=[.,](?:\s|$))(?!\. ?\.)(?<!\. )", "", text)
            yield Block(within.kind, text, within.speaker, tuple(self._labels))
        self._words, self._labels, self._letter_apart = [], [], True

    def _add(self, text: str) -> None:
        """A letter that is a picture goes before the next words, unless they have it too."""
        if self._letter and (words := text.lstrip()):
            letter, self._letter = self._letter, ""
            repeated = letter[-1].isupper() and words.lstrip("“‘\"'«¿¡").startswith(letter[-1])
            if not repeated and (not self._letter_apart or words[0].islower() or words[:2].isupper()):
                text = letter + (text if letter[-1] in "AIO" and not self._letter_apart else words)
        if text:
            self._words.append(text)

    def _enter(self, tag: Tag) -> bool:
        """Add what the tag itself stands for, and say whether its children are still to be read."""
        name, looks = tag.name, f"{tag.get('class', '')} {tag.get('style', '')}" if tag.name == "span" else ""
        formula = tag.parent.name if tag.parent and tag.parent.name in ("msup", "mfrac") else None
        second = formula if formula and tag.find_previous_sibling(True) else None
        # A tag that was never closed holds the rest of the page.
        if (name == "sup" or second == "msup" or _RAISED.search(looks)) and len(tag.get_text()) <= LONGEST_SCRIPT:
            said = (text for text in tag.strings if text.parent is tag or not why_unspoken(text.parent or tag))
            whole = "".join(said)
            self._add(numbers.raised(whole, self._before) + " " * whole[-1:].isspace())
            return False
        if (name == "sub" or _LOWERED.search(looks)) and len(tag.get_text()) <= LONGEST_SCRIPT:
            self._add(numbers.lowered(tag.get_text(), self._before))
            return False
        if name == "img":
            self._picture(tag)
        elif name == "break":
            self._add(f'<break time="{tag["time"]}"/>' if tag.has_attr("time") else "<break/>")
        elif name == "br" or name == "mfrac" or second:
            self._words.append({"br": "\n", "mfrac": " "}.get(name, "/"))
        elif name in _CELLS and tag.get_text(strip=True) and (row := "".join(self._words).rstrip()):
            self._words = [row, " " if row[-1] in ".,;:!?" else ", "]
        elif not self._before.rpartition("\n")[2].strip() and (label := _label(tag)):
            self._labels.append(label)
        return True

    def _picture(self, tag: Tag) -> None:
        if letter := _LETTER.fullmatch(str(tag.get("alt", "")).strip()):
            self._letter, self._letter_apart = letter[1], False
        elif not self._before.strip() and isinstance(rest := tag.next_sibling, str) and rest[:1].islower():
            self.left_out[LOST_INITIAL].append(rest)


def _speaker(tag: Tag) -> str | None:
    """What heads a table's row or a definition. It is a speaker if the cast has that name."""
    if tag.name == "tr":
        head = tag.find(_CELLS)
        head = head if head and head.find_next_sibling(_CELLS) else None
    else:
        head = tag.find_previous_sibling("dt") if tag.name == "dd" else None
    return head.get_text().strip()[:LONGEST_LABEL] if head else None


def _label(tag: Tag) -> str | None:
    """The text of a tag that starts a line, if it is set off from the rest as a speaker's name would be."""
    if tag.name not in (*_SET_OFF, *_CELLS, "dt") or len(text := tag.get_text().strip()) > LONGEST_LABEL:
        return None
    after = tag.next_sibling if isinstance(tag.next_sibling, str) else ""
    stopped = text.endswith((".", "—", "–")) or after.lstrip(" ").startswith((".", "—", "–", "(", "["))
    persona = _PERSONA.search(f"{tag.get('epub:type', '')} {tag.get('class', '')}") and not after.strip()[:1].islower()
    return text if tag.name not in _SET_OFF or stopped or persona else None
