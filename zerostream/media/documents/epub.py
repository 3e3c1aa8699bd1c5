"""EPUB 2 and 3: the pages in reading order, with chapters from the table of contents."""

from __future__ import annotations

import posixpath
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urldefrag
from xml.etree import ElementTree
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from bs4 import Tag

from zerostream.core.errors import RequestError
from zerostream.media.documents import html
from zerostream.media.documents.document import MAX_TEXT_BYTES, Block, Document, Kind
from zerostream.media.files import opened

MAX_UNPACKED_BYTES = 500_000_000
"""With its pictures and fonts, which are never read."""
CONTAINER = "META-INF/container.xml"
_PAGES = ("application/xhtml+xml", "text/html")
_UNSPOKEN = ("cover", "title-page", "toc", "copyright-page", "colophon", "notes")
"""In EPUB 2's guide."""
_TITLE_PAGE = re.compile(r"(^|/)(title[_-]?page|cover)\.\w+$", re.IGNORECASE)
_NOTES = ("p", "li", "aside", "dl", "div")
_ENCRYPTED = "The EPUB is encrypted, by DRM or a password: use a copy that is not."


def read(path: Path) -> Document:
    with opened(path, "EPUB") as file:
        try:
            with ZipFile(file) as archive:
                return _Book(archive).document()
        except (BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
            raise RequestError(f"The EPUB is damaged, or is not an EPUB: {str(error)[:100]}.") from error


class _Book:
    def __init__(self, archive: ZipFile) -> None:
        self.archive, self.allowance = archive, MAX_TEXT_BYTES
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
        self.package = self.xml(self.base)
        self.items = {item.get("id"): item for item in self.package.iterfind("{*}manifest/{*}item")}

    def document(self) -> Document:
        names = list(self.reading_order())
        self.check(names)
        pages = {name: html.parse(self.content(name)) for name in names}
        contents, blocks = self.contents(pages), list[Block]()
        _drop_notes(pages)
        for name, page in pages.items():
            chapters = contents[name] if any(contents.values()) else html.chapters_at_headings(page)
            if title := chapters.get(""):
                blocks.append(Block(Kind.CHAPTER, title))
            blocks += html.blocks(page, chapters)
        title, author = (self.package.findtext(f"{{*}}metadata//{{*}}{name}", "") for name in ("title", "creator"))
        return Document(blocks, " ".join(title.split()), " ".join(author.split()))

    def reading_order(self) -> Iterator[str]:
        guide = (entry for entry in self.package.iterfind("{*}guide/{*}reference") if entry.get("type") in _UNSPOKEN)
        unspoken = {_resolve(self.base, entry.get("href", "")) for entry in guide}
        for entry in self.package.iterfind("{*}spine/{*}itemref"):
            if (item := self.items.get(entry.get("idref"))) is None:
                raise RequestError(f"The EPUB is damaged: its page {str(entry.get('idref'))[:80]!r} is not listed.")
            name = self.name(item)
            aside = entry.get("linear") == "no" or (name, "") in unspoken or "nav" in item.get("properties", "").split()
            if item.get("media-type") in _PAGES and not aside and not _TITLE_PAGE.search(name):
                yield name

    def contents(self, pages: Collection[str]) -> dict[str, dict[str, str]]:
        """For each page, the titles of its chapters by the id where each starts.

        An entry on the same page as the one that it is listed under is only a section, unless that one is the book.
        """
        entries = [
            (*_resolve(base, link), title, above and _resolve(base, above)[0])
            for base, link, title, above in self.entries()
        ]
        whole = sum(name in pages and not above for name, _, _, above in entries) == 1
        contents: dict[str, dict[str, str]] = defaultdict(dict)
        for name, place, title, above in entries:
            if name in pages and (whole or name != above):
                contents[name].setdefault(place, " ".join(title.split()))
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

    def xml(self, name: str) -> ElementTree.Element:
        try:
            return ElementTree.fromstring(self.content(name).lstrip())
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
                    note["hidden"] = ""
            elif tag.name == "a" and html.is_note_mark(tag):
                marks[_resolve(name, str(tag["href"]))] = tag.get_text(strip=True).strip("[]()")
