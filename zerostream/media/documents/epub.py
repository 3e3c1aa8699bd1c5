"""EPUB 2 and 3: the pages in reading order, with chapters from the table of contents."""

from __future__ import annotations

import math
import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from urllib.parse import unquote, urldefrag
from xml.etree import ElementTree
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from bs4 import Tag

from zerostream.core.errors import RequestError
from zerostream.media.documents import html
from zerostream.media.documents.document import MAX_TEXT_BYTES, Block, Document, Kind, left_out_notes
from zerostream.media.documents.unspoken import is_note_mark
from zerostream.media.files import opened

MAX_UNPACKED_BYTES = 500_000_000
"""With its pictures and fonts, which are never read."""
MAX_FALLBACKS = 20
CONTAINER = "META-INF/container.xml"
_PAGES = ("application/xhtml+xml", "text/html", "text/x-oeb1-document")
_SUFFIXES = (".xhtml", ".html", ".htm")
_UNSPOKEN = ("cover", "title-page", "toc", "copyright-page", "colophon", "notes")
"""In EPUB 2's guide."""
_TITLE_PAGE = re.compile(r"(^|/)(title[_-]?page|cover)\.\w+$", re.IGNORECASE)
_NOTES = ("p", "li", "aside", "dl", "div")
_ENCRYPTED = "The EPUB is encrypted, by DRM or a password: use a copy that is not."


class _Role(Enum):
    """Of a page, as a note would name it."""

    SAID = "a page"
    FRONT = "a long page that is marked as a cover, a title page or the like"
    ASIDE = "a page that is outside the reading order"
    UNREADABLE = "a page that is not text"


_UNREMARKED = {_Role.FRONT: 3000, _Role.ASIDE: len("Footnotes:")}
"""The most characters that such a page can have, and be left out with no note. A page of notes keeps its heading."""


def read(path: Path) -> Document:
    with _opened(path) as book:
        return book.document()


def cover(path: Path) -> bytes | None:
    with _opened(path) as book:
        return book.cover()


@contextmanager
def _opened(path: Path) -> Iterator[_Book]:
    with opened(path, "EPUB") as file:
        try:
            with ZipFile(file) as archive:
                yield _Book(archive)
        except (BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
            raise RequestError(f"The EPUB is damaged, or is not an EPUB: {str(error)[:100]}.") from error


class _Book:
    def __init__(self, archive: ZipFile) -> None:
        self.archive, self.allowance = archive, MAX_TEXT_BYTES
        self.notes: list[str] = []
        if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNPACKED_BYTES:
            limit = MAX_UNPACKED_BYTES / 1e6
            raise RequestError(
                f"The EPUB is too large: it unpacks to {size / 1e6:,.0f} MB, and the limit is {limit:g}."
            )
        # A book that was unpacked and zipped again is often inside a folder.
        container = min((name for name in archive.namelist() if name.endswith(CONTAINER)), key=len, default=CONTAINER)
        root, self.locked = container.removesuffix(CONTAINER), set[str]()
        if (encryption := f"{root}META-INF/encryption.xml") in archive.NameToInfo:  # it may cover only fonts
            ciphers = self.xml(encryption).iterfind(".//{*}CipherReference")
            self.locked = {_resolve(root, cipher.get("URI", ""))[0] for cipher in ciphers}
        if (package := self.xml(container).find(".//{*}rootfile")) is None:
            raise RequestError("The EPUB is damaged: it names no package file.")
        self.base = root + package.get("full-path", "")
        self.package = self.xml(self.base, mend=True)
        self.items = {item.get("id"): item for item in self.package.iterfind("{*}manifest/{*}item")}

    def document(self) -> Document:
        spine = list(self.spine())
        names = [name for name, role in spine if role is _Role.SAID]
        self.check(names)
        pages = {name: html.parse(self.content(name)) for name in names}
        contents, blocks, reader = self.contents(pages), list[Block](), html.Reader()
        asides = {name: html.parse(self.optional(name)) for name, role in spine if role in _UNREMARKED}
        _drop_notes({**pages, **asides})
        sheets = [self.name(item) for item in self.items.values() if item.get("media-type") == "text/css"]
        placings = html.placings("".join(self.optional(name).decode(errors="replace") for name in sheets))
        for name, page in pages.items():
            html.apply_placings(page, placings | html.placings("".join(tag.text for tag in page.find_all("style"))))
            chapters = contents[name] if any(contents.values()) else html.chapters_at_headings(page)
            if title := chapters.get(""):
                blocks.append(Block(Kind.CHAPTER, title))
            blocks += reader.blocks(page, chapters)
        for name, role in spine:
            text = " ".join(block.text for block in html.Reader().blocks(asides[name], {})) if name in asides else ""
            if role is _Role.UNREADABLE or len(text) > _UNREMARKED.get(role, math.inf):
                reader.left_out[role.value].append(text or posixpath.basename(name))
        title, author = (self.package.findtext(f"{{*}}metadata//{{*}}{name}", "") for name in ("title", "creator"))
        notes = (*self.notes, *left_out_notes(reader.left_out))
        return Document(blocks, " ".join(title.split()), " ".join(author.split()), notes)

    def cover(self) -> bytes | None:
        """EPUB 3 marks the picture, EPUB 2 names it, and some books have only a page that shows it."""
        named = {meta.get("content") for meta in self.package.iterfind(".//{*}meta[@name='cover']")}
        for item in self.items.values():
            marked = "cover-image" in item.get("properties", "").split() or named & {item.get("id"), item.get("href")}
            if marked and item.get("media-type", "").startswith("image/"):
                return self.content(self.name(item))
        for entry in self.package.iterfind("{*}guide/{*}reference[@type='cover']"):
            name = _resolve(self.base, entry.get("href", ""))[0]
            if picture := html.parse(self.optional(name)).find(("img", "image")):
                return self.content(_resolve(name, str(picture.get("src") or picture.get("xlink:href")))[0])
        return None

    def spine(self) -> Iterator[tuple[str, _Role]]:
        """The pages in reading order."""
        guide = {
            _resolve(self.base, entry.get("href", "")): entry.get("type")
            for entry in self.package.iterfind("{*}guide/{*}reference")
            if entry.get("type") in _UNSPOKEN
        }
        for entry in self.package.iterfind("{*}spine/{*}itemref"):
            if (item := self.items.get(entry.get("idref"))) is None:
                raise RequestError(f"The EPUB is damaged: its page {str(entry.get('idref'))[:80]!r} is not listed.")
            page = self.readable(item)
            name = self.name(item if page is None else page)
            listed = guide.get((name, ""))
            if listed in ("toc", "notes") or "nav" in item.get("properties", "").split():
                continue
            if listed or _TITLE_PAGE.search(name):
                yield from [] if page is None else [(name, _Role.FRONT)]
            elif page is None:
                yield name, _Role.UNREADABLE
            else:
                yield name, _Role.ASIDE if entry.get("linear") == "no" else _Role.SAID

    def readable(self, item: ElementTree.Element | None) -> ElementTree.Element | None:
        """The item if it is HTML, or else the first of its fallbacks that is. They may run in a circle."""
        for _ in range(MAX_FALLBACKS):
            if item is None or item.get("media-type") in _PAGES or item.get("href", "").lower().endswith(_SUFFIXES):
                return item
            item = self.items.get(item.get("fallback", ""))
        return None

    def contents(self, pages: Mapping[str, Tag]) -> dict[str, dict[str, str]]:
        """For each page, the titles of its chapters by the id where each starts.

        An entry on the same page as the one that it is listed under is only a section, unless that one is the book.
        """
        try:
            entries = [
                (*_resolve(base, link), title, above and _resolve(base, above)[0])
                for base, link, title, above in self.entries()
            ]
        except RequestError:
            entries = []
            self.notes.append("The table of contents is damaged, so the chapters are taken from the headings.")
        whole = sum(name in pages and not above for name, _, _, above in entries) == 1
        contents: dict[str, dict[str, str]] = defaultdict(dict)
        places = {
            name: {"", *(tag.get("id") or tag.get("name") for tag in page.find_all(True))}
            for name, page in pages.items()
        }
        lost = []
        for name, place, title, above in entries:
            if name not in self.archive.NameToInfo or (name in pages and contents[name] and place not in places[name]):
                lost.append(title)
            elif name in pages and (whole or name != above):
                contents[name].setdefault(place if place in places[name] else "", " ".join(title.split()))
        self.notes += left_out_notes({"a chapter mark that leads nowhere": lost} if lost else {})
        return contents

    def entries(self) -> Iterator[tuple[str, str, str, str | None]]:
        """The file that holds each entry, its link, its title, and the link of the entry that it is under."""
        for item in self.items.values():
            if "nav" in item.get("properties", "").split():
                page = html.parse(self.content(self.name(item)))
                for link in (page.select_one(r"nav[epub\:type~=toc]") or page).select("a[href]"):
                    outer = link.find_parents("li", limit=2)[1:]
                    above = outer[0].find("a", href=True, recursive=False) if outer else None
                    yield self.name(item), str(link["href"]), link.get_text(), str(above["href"]) if above else None
                return
        for item in self.items.values():
            if item.get("media-type") == "application/x-dtbncx+xml":
                ncx = self.xml(self.name(item))
                parents = {child: parent for parent in ncx.iter() for child in parent}
                links = {
                    parents[content]: content.get("src", "") for content in ncx.iterfind(".//{*}navPoint/{*}content")
                }
                for point, target in links.items():
                    yield self.name(item), target, point.findtext("{*}navLabel/{*}text", ""), links.get(parents[point])

    def name(self, item: ElementTree.Element) -> str:
        return _resolve(self.base, item.get("href", ""))[0]

    def check(self, names: list[str]) -> None:
        """From the archive's index alone, so that a refusal waits for no parsing."""
        for name in names:
            if (entry := self.archive.NameToInfo.get(name)) is None:
                raise RequestError(f"The EPUB is damaged: {name[:80]!r} is missing from it.")
            if entry.flag_bits & 1 or name in self.locked:
                raise RequestError(_ENCRYPTED)
            if entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # the others cannot be unpacked a part at a time
                raise RequestError("The EPUB is compressed in a way that the format does not allow: convert it again.")
        if sum(self.archive.getinfo(name).file_size for name in names) > self.allowance:
            raise RequestError(f"The EPUB is too large: its pages unpack to over {MAX_TEXT_BYTES / 1e6:g} MB.")

    def content(self, name: str) -> bytes:
        self.check([name])
        size = self.archive.getinfo(name).file_size
        self.allowance -= size
        with self.archive.open(name) as file:
            return file.read(size + 1)  # with no size, all would be unpacked before the index was found to lie

    def optional(self, name: str) -> bytes:
        """A file that the book can be read without."""
        try:
            return self.content(name)
        except RequestError:
            return b""

    def xml(self, name: str, mend: bool = False) -> ElementTree.Element:
        """To `mend` is to allow a bare ampersand, as in a title that was typed in."""
        content = self.content(name).lstrip()
        try:
            return ElementTree.fromstring(re.sub(rb"&(?![#\w\0]+;)", b"&amp;", content) if mend else content)
        except (ElementTree.ParseError, LookupError) as error:
            raise RequestError(f"The EPUB is damaged: {name[:80]!r} is not XML ({error}).") from error


def _resolve(base: str, link: str) -> tuple[str, str]:
    """The file that a link in the file `base` leads to, and the id in it."""
    path, place = map(unquote, urldefrag(link))
    return posixpath.normpath(posixpath.join(posixpath.dirname(base), path)) if path else base, place


def _drop_notes(pages: Mapping[str, Tag]) -> None:
    """Older books do not label their notes. There, a note is what a mark leads on to, if it repeats the mark."""
    marks: dict[tuple[str, str], str] = {}
    for name, page in pages.items():
        for tag in page.find_all(True):
            if mark := marks.get((name, str(tag.get("id") or tag.get("name")))):
                note = tag if tag.name in _NOTES else tag.find_parent(_NOTES)
                if note and (note.name in ("li", "aside") or note.get_text(strip=True).lstrip("[(").startswith(mark)):
                    note["role"] = "doc-footnote"
            elif tag.name == "a" and is_note_mark(tag):
                marks[_resolve(name, str(tag["href"]))] = tag.get_text(strip=True).strip("[]()")
