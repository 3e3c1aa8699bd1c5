"""HTML: an EPUB's pages, and what Markdown becomes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from bs4 import BeautifulSoup, NavigableString, Tag

from zerostream.media.documents.document import Block, Kind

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
_SILENT_TAGS = {
    "head",
    "title",
    "script",
    "style",
    "nav",
    "svg",
    "rt",
    "rp",
    "annotation",
    "audio",
    "video",
    "template",
}
# Each is an epub:type, a role less its `doc-`, or a class that converters use for the same.
_SILENT_PARTS = re.compile(
    r"(foot|end|rear)?note-?ref|(foot|end|rear)notes?(-\w+)?|fnanchor|backlink|page-?break|pagenum|pageno"
    r"|toc|landmarks|page-list|cover|titlepage|halftitlepage|copyright-page|imprint|colophon|pg-boilerplate"
)
_HIDDEN = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_MARK = re.compile(r"[\[(]?(\d{1,4}|[*†‡§]+|[a-z]|[ivx]+)[\])]?|↩.?")


def parse(content: str | bytes) -> BeautifulSoup:
    """Python's own parser is the one that understands XHTML's `<a/>`, and also forgives HTML."""
    return BeautifulSoup(content, "html.parser", multi_valued_attributes=None)


def blocks(page: Tag, chapters: Mapping[str, str]) -> Iterator[Block]:
    """`chapters` gives the title of the chapter that starts at each of some ids."""
    words: list[str] = []
    stack = [(iter(page.children), Kind.PARAGRAPH, True)]  # not recursion: unclosed tags nest without limit

    def flush() -> Iterator[Block]:
        if text := "".join(words).strip():
            yield Block(stack[-1][1], re.sub(r"(?<=\S) +(?=[.,](?:\s|$))(?!\. ?\.)(?<!\. )", "", text))
        words.clear()

    while stack:
        children, kind, is_block = stack[-1]
        node = next(children, None)
        if node is None:
            if is_block:
                yield from flush()
            stack.pop()
        elif type(node) is NavigableString:  # its subclasses are comments and declarations
            words.append(node)
        elif isinstance(node, Tag):
            if not (silent := is_silent(node)) and (node.name in _KINDS or node.name == "hr"):
                yield from flush()
            if title := chapters.get(str(node.get("id") or node.get("name"))):
                yield Block(Kind.CHAPTER, title)
            if silent:
                continue
            if node.name == "hr":
                yield Block(Kind.SCENE_BREAK)
            words.append(_stands_for(node, words))
            inner = kind if node.name in ("p", "div") else _KINDS.get(node.name, kind)
            stack.append((iter(node.children), inner, node.name in _KINDS))


def _stands_for(tag: Tag, words: list[str]) -> str:
    if tag.name == "break":
        return f'<break time="{tag["time"]}"/>' if tag.has_attr("time") else "<break/>"
    if tag.name in ("td", "th") and tag.get_text(strip=True) and (row := "".join(words).rstrip()):
        words[:] = [row]
        return " " if row[-1] in ".,;:!?" else ", "
    return "\n" if tag.name == "br" else ""


def is_silent(tag: Tag) -> bool:
    if tag.name in _SILENT_TAGS or (tag.name == "code" and tag.parent is not None and tag.parent.name == "pre"):
        return True
    if tag.has_attr("hidden") or tag.get("aria-hidden") == "true" or _HIDDEN.search(str(tag.get("style"))):
        return True
    parts = f"{tag.get('epub:type', '')} {tag.get('role', '')}".replace("doc-", "").split()
    # As a class, these say only that a page starts there, or may well be on something else.
    parts += [name for name in str(tag.get("class", "")).lower().split() if "break" not in name and name != "cover"]
    if any(map(_SILENT_PARTS.fullmatch, parts)):
        return True
    if tag.name == "figcaption" or tag.get("class") == "caption":  # converters make one of every picture's `alt`
        return tag.find_previous_sibling("img") is not None
    if tag.name == "a" and (target := str(tag.get("href", ""))):
        return tag.get_text(strip=True) in (target, target.removeprefix("mailto:")) or is_note_mark(tag)
    return False


def is_note_mark(link: Tag) -> bool:
    """A raised or bracketed link to a place in the book, whose text is only a number or a sign."""
    text = link.get_text(strip=True)
    if "#" not in str(link.get("href")) or not _MARK.fullmatch(text):
        return False
    raised = link.find("sup") is not None or (link.parent is not None and link.parent.name == "sup")
    return raised or not (text[0].isalnum() or text[0] == "(")


def chapters_at_headings(page: Tag) -> dict[str, str]:
    """For a document with no table of contents. A lone heading above all others is its title, and not their level."""
    levels = [found for name in _HEADINGS if (found := page.find_all(name))]
    chapters: dict[str, str] = {}
    for heading in (heading for level in levels[: 2 if levels and len(levels[0]) == 1 else 1] for heading in level):
        heading["id"] = name = f"chapter {len(chapters)}"
        chapters[name] = " ".join(block.text for block in blocks(heading, {}))
    return chapters
