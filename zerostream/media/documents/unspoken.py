"""What a narrator passes over in a page of HTML."""

from __future__ import annotations

import re

from bs4 import Tag

LISTED, CODE, HIDDEN = "listed", "code", "hidden text"
"""Why a part is not said. Every reader expects the first to be left out, and is told of the others."""

_TAGS = {"head", "title", "script", "style", "nav", "svg", "rt", "rp", "annotation", "audio", "video", "template"}
# Each is an epub:type, a role less its `doc-`, or a class that converters use for the same.
_PARTS = re.compile(
    r"(foot|end|rear)?note-?ref|(foot|end|rear)notes?(-\w+)?|fnanchor|backlink|page-?break|pagenum|pageno"
    r"|toc|landmarks|page-list|cover|titlepage|halftitlepage|copyright-page|imprint|colophon|pg-boilerplate"
)
_HIDDEN = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_MARK = re.compile(r"[\[(]?(\d{1,4}|[*†‡§]+|[a-z]|[ivx]+)[\])]?|↩.?")
_MARGIN_CLASS = re.compile(r"(line|verse|para|page|\bl|\bv)[-_]?(n|no|nr|num|number)\b|margin|side-?note", re.I)
_MARGIN_STYLE = re.compile(r"float\s*:\s*(left|right)|position\s*:\s*absolute", re.IGNORECASE)


def why_unspoken(tag: Tag) -> str | None:
    if tag.name in _TAGS or _is_apparatus(tag) or _is_margin_number(tag):
        return LISTED
    if tag.name == "code" and tag.parent is not None and tag.parent.name == "pre":
        return CODE
    if tag.has_attr("hidden") or tag.get("aria-hidden") == "true" or _HIDDEN.search(str(tag.get("style"))):
        return HIDDEN
    return None


def is_note_mark(link: Tag) -> bool:
    """A raised or bracketed link to a place in the book, whose text is only a number or a sign."""
    text = link.get_text(strip=True)
    if "#" not in str(link.get("href")) or not _MARK.fullmatch(text):
        return False
    raised = link.find("sup") is not None or (link.parent is not None and link.parent.name == "sup")
    return raised or not (text[0].isalnum() or text[0] == "(")


def _is_apparatus(tag: Tag) -> bool:
    parts = f"{tag.get('epub:type', '')} {tag.get('role', '')}".replace("doc-", "").split()
    # As a class, these say only that a page starts there, or may well be on something else.
    parts += [name for name in str(tag.get("class", "")).lower().split() if "break" not in name and name != "cover"]
    if any(map(_PARTS.fullmatch, parts)):
        return True
    if tag.name == "figcaption" or tag.get("class") == "caption":  # converters make one of every picture's `alt`
        return tag.find_previous_sibling("img") is not None
    if tag.name == "a" and (target := str(tag.get("href", ""))):
        return tag.get_text(strip=True) in (target, target.removeprefix("mailto:")) or is_note_mark(tag)
    return False


def _is_margin_number(tag: Tag) -> bool:
    """A large first digit floats too, but the rest of its number follows it."""
    if not (_MARGIN_CLASS.search(str(tag.get("class", ""))) or _MARGIN_STYLE.search(str(tag.get("style", "")))):
        return False
    carries_on = isinstance(tag.next_sibling, str) and tag.next_sibling[:1].isdecimal()
    return not carries_on and bool(re.fullmatch(r"[\[({]?\d{1,5}[a-e]?[\])}.]?", tag.get_text(strip=True)))
