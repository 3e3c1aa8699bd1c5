"""Markdown: CommonMark, with the extensions that GitHub and pandoc have in common."""

from __future__ import annotations

import re
from pathlib import Path

import yaml
from markdown_it import MarkdownIt
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.tasklists import tasklists_plugin

from zerostream.media.documents import html
from zerostream.media.documents.document import MAX_COVER_BYTES, MAX_TEXT_BYTES, Document, left_out_notes
from zerostream.media.documents.numbers import without_line_numbers
from zerostream.media.documents.unspoken import CODE
from zerostream.media.files import read_small
from zerostream.media.text import read_text

_FRONT_MATTER = re.compile(
    r"(?:---|\+\+\+)[ \t]*\n((?:#.*\n)*[ \t]*[\w-]+ *[:=](?s:.*?))\n(?:---|\.\.\.|\+\+\+)[ \t]*$", re.M
)
# pandoc's attributes and fenced divs, and GitHub's alerts.
_SIGNS = re.compile(r"\{[#.][A-Za-z][^{}\n]{0,200}\}|^:::.*$|(?<=^> )\[![A-Za-z]+\]", re.M)
_SCRIPTS = re.compile(r"(?<=[^\s\[])\^([-−+]?\w{1,6})\^|(?<=[\w/])~(\d{1,6})~(?!~)")  # pandoc's 10^6^ and H~2~O


def read(path: Path) -> Document:
    about, text = _parts(path)
    text = _SCRIPTS.sub(_as_tag, without_line_numbers(text))
    # In prose an indented line is a paragraph, so only fenced code counts as code.
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("code")
    parser.use(footnote_plugin).use(tasklists_plugin).use(deflist_plugin)
    # On a line of its own a pause would open a block of raw HTML, in which Markdown's signs are text.
    text = re.sub(r"(?mi)^(?=<break\b)", r"\\", _SIGNS.sub("", text))
    page = html.parse(f"<body>{parser.render(text)}</body>")
    chapters = html.chapters_at_headings(page)
    headings = page.find_all("h1")
    title = about.get("title") or (chapters.get(str(headings[0]["id"]), "") if len(headings) == 1 else "")
    reader = html.Reader()
    blocks = list(reader.blocks(page, chapters))
    reader.left_out.pop(CODE, None)  # its author fenced it
    return Document(blocks, title, about.get("author", ""), tuple(left_out_notes(reader.left_out)))


def cover(path: Path) -> bytes | None:
    """The picture that the front matter names, as pandoc's does."""
    name = _parts(path)[0].get("cover-image")
    return read_small(path.parent / name, "cover", MAX_COVER_BYTES) if name else None


def _parts(path: Path) -> tuple[dict[str, str], str]:
    """The front matter's fields, and the text."""
    text = re.sub(r"\r\n?", "\n", read_text(path, MAX_TEXT_BYTES)).lstrip()
    front = _FRONT_MATTER.match(text)
    return (_fields(front[1]), text[front.end() :]) if front else ({}, text)


def _as_tag(found: re.Match[str]) -> str:
    return f"<sup>{found[1]}</sup>" if found[1] else f"<sub>{found[2]}</sub>"


def _fields(front_matter: str) -> dict[str, str]:
    """Nothing in it is spoken, so front matter that is not YAML costs only the title."""
    try:
        fields = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    return {name: value for name, value in fields.items() if isinstance(value, str)} if isinstance(fields, dict) else {}
