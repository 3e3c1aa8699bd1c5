"""What a recording says of itself: its title, author, cover and chapters, and the forms that FFmpeg cannot write."""

from __future__ import annotations

import io
import struct
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from zerostream.core.errors import RequestError
from zerostream.media.encoders import SAMPLE_RATE

MAX_VORBIS_CHAPTERS = 1000
"""They are numbered with three digits."""
ID3_ENTRIES = 255
"""The most that one table of contents counts. More go in tables of their own, under the first."""
FRONT_COVER = 3
COVER_SIDE = 2400


@dataclass(frozen=True)
class Span:
    """A subtitle or a chapter, from one sample to another."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Cover:
    content: bytes
    media_type: str
    width: int
    height: int

    @classmethod
    def of(cls, content: bytes) -> Cover:
        """Players show JPEG and PNG. Any other picture, or a very large one, becomes a JPEG."""
        from PIL import Image

        try:
            with Image.open(io.BytesIO(content)) as picture:
                picture.load()
                if picture.format in ("JPEG", "PNG") and max(picture.size) <= COVER_SIDE:
                    return cls(content, Image.MIME[picture.format], *picture.size)
                picture.thumbnail((COVER_SIDE, COVER_SIDE))
                picture.convert("RGB").save(converted := io.BytesIO(), "JPEG", quality=90)
                return cls(converted.getvalue(), "image/jpeg", *picture.size)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise RequestError("The cover is not a picture that can be read: use a JPEG or a PNG.") from error


@dataclass
class Tags:
    title: str = ""
    author: str = ""
    cover: Cover | None = None
    chapters: Sequence[Span] = field(default_factory=list)
    """They can be set until the last sample has come."""

    @property
    def texts(self) -> dict[str, str]:
        named = {"title": self.title, "album": self.title, "artist": self.author}
        return {name: value for name, value in named.items() if value}


def milliseconds(span: Span) -> tuple[int, int]:
    return span.start * 1000 // SAMPLE_RATE, span.end * 1000 // SAMPLE_RATE


def clock(sample: int) -> str:
    seconds, ms = divmod(round(sample * 1000 / SAMPLE_RATE), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{ms:03}"


def vorbis_chapters(chapters: Sequence[Span]) -> dict[str, str]:
    """FFmpeg would write these itself for Ogg, but half of them a second late."""
    tags: dict[str, str] = {}
    for number, span in enumerate(chapters[:MAX_VORBIS_CHAPTERS]):
        tags |= {f"CHAPTER{number:03}": clock(span.start), f"CHAPTER{number:03}NAME": span.text}
    return tags


def vorbis_cover(cover: Cover) -> dict[str, str]:
    kind = cover.media_type.encode()
    head = struct.pack(f">2I{len(kind)}s5I", FRONT_COVER, len(kind), kind, 0, cover.width, cover.height, 24, 0)
    return {"METADATA_BLOCK_PICTURE": b64encode(head + struct.pack(">I", len(cover.content)) + cover.content).decode()}


def id3_frames(tags: Tags) -> bytes:
    """The body of an ID3v2.4 tag. FFmpeg's has one table of contents, whose count of chapters overflows."""
    names = {"title": b"TIT2", "album": b"TALB", "artist": b"TPE1"}
    frames = [_text(names[name], value) for name, value in tags.texts.items()]
    if cover := tags.cover:
        frames.append(_frame(b"APIC", b"\0%s\0%c\0%s" % (cover.media_type.encode(), FRONT_COVER, cover.content)))
    ids = [b"ch%d\0" % number for number in range(len(tags.chapters))]
    frames += _tables(ids) if ids else ()
    for name, span in zip(ids, tags.chapters, strict=True):
        frames.append(
            _frame(b"CHAP", name + struct.pack(">2I2i", *milliseconds(span), -1, -1) + _text(b"TIT2", span.text))
        )
    return b"".join(frames)


def _tables(ids: list[bytes], level: int = 0) -> Iterator[bytes]:
    ordered, top = 1, 2
    if len(ids) <= ID3_ENTRIES:
        yield _frame(b"CTOC", b"toc\0%c%c%s" % (ordered | top, len(ids), b"".join(ids)))
        return
    groups = {b"toc%d.%d\0" % (level, at): ids[at : at + ID3_ENTRIES] for at in range(0, len(ids), ID3_ENTRIES)}
    yield from _tables(list(groups), level + 1)
    for name, group in groups.items():
        yield _frame(b"CTOC", b"%s%c%c%s" % (name, ordered, len(group), b"".join(group)))


def _text(name: bytes, text: str) -> bytes:
    return _frame(name, b"\3%s\0" % text.encode())  # 3 is UTF-8


def _frame(name: bytes, body: bytes) -> bytes:
    return name + bytes(len(body) >> shift & 0x7F for shift in (21, 14, 7, 0)) + b"\0\0" + body
