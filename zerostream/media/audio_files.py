"""Finished files: audio in the format that its suffix names, with its tags, and subtitles."""

from __future__ import annotations

import io
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from html import escape
from pathlib import Path
from typing import Any, BinaryIO

from zerostream.core.outputs import is_device, replacing, write_file
from zerostream.media.audio_parts import ParallelEncoder, SerialEncoder, add_stream
from zerostream.media.encoders import FORMATS, AudioEncoder, Format
from zerostream.media.tags import (
    MAX_VORBIS_CHAPTERS,
    Span,
    Tags,
    clock,
    id3_frames,
    milliseconds,
    vorbis_chapters,
    vorbis_cover,
)

_MP4 = replace(FORMATS["aac"], container="mp4", media_type="audio/mp4")
SUFFIXES = {**{f".{name}": FORMATS[name] for name in ("wav", "flac", "mp3", "opus")}, ".m4a": _MP4, ".m4b": _MP4}
SUBTITLES = (".srt", ".vtt")
WAV_SAMPLES = 2**31 - 64
"""Nearly 25 hours, which is all that a WAV's header can count. A longer one is written as RF64."""
NERO_CHAPTERS = 255
"""An MP4 lists its chapters twice. One list ends here, so a longer book has only the other."""
ID3_HEADER_BYTES = 10
_OPTIONS = {
    "aac": {"aac_coder": "fast"},  # about three times as quick as the default, which is meant for lower bit rates
    "libmp3lame": {"reservoir": "0"},  # or a frame would keep some of its bits in those of the part before
}

Add = Callable[[bytes], object]
"""Takes 16-bit samples."""


@contextmanager
def audio_file(path: Path, tags: Tags | None = None, samples: int = 0) -> Iterator[Add]:
    """`path` is replaced only if the block ends well. `samples` is the most that can come, if that is very many."""
    format = SUFFIXES.get(path.suffix.lower(), FORMATS["wav"])
    with replacing(path) as file:
        if is_device(path):
            writer = audio_stream(file, FORMATS["aac"] if format is _MP4 else format)
        elif format.container == "wav":
            writer = _wav(Path(file.name), samples)
        else:
            writer = _tagged(Path(file.name), format, tags or Tags())
        with writer as add:
            yield add


def lost_chapters(path: Path, count: int) -> list[str]:
    """A note, if the format has chapters but no room for so many."""
    if count > MAX_VORBIS_CHAPTERS and path.suffix.lower() in (".opus", ".flac"):
        return [
            f"{path.name} marks only {MAX_VORBIS_CHAPTERS:,} of the {count:,} chapters: .m4b and .mp3 hold them all."
        ]
    return []


@contextmanager
def _wav(path: Path, samples: int) -> Iterator[Add]:
    """With no tags: simple programs expect a WAV's samples straight after its header."""
    encoder = AudioEncoder("wav", file=path)
    if samples > WAV_SAMPLES:
        encoder.container.container_options["rf64"] = "auto"
    with _closing(encoder.container):
        yield encoder.add
        encoder.finish()


@contextmanager
def _tagged(path: Path, format: Format, tags: Tags) -> Iterator[Add]:
    import av

    container = av.open(path, "w", format=format.container, options={"fflags": "+bitexact"})
    with _closing(container), tempfile.TemporaryFile(dir=path.parent) as spool:
        settings = (format.codec, format.bit_rate, _OPTIONS.get(format.codec, {}))
        stream = add_stream(container, settings)
        encoder = ParallelEncoder(stream, spool, settings) if format.bit_rate else SerialEncoder(stream, spool)
        with closing(encoder):
            yield encoder.add
            cover = _describe(container, format, tags)
            container.start_encoding()
            container.mux(cover)
            for packets in encoder.finish():
                container.mux(packets)
        container.close()
    if format.container == "mp3":
        with path.open("r+b") as file:
            file.seek(ID3_HEADER_BYTES)
            file.write(id3_frames(tags))


@contextmanager
def _closing(container: Any) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):  # after a failure, that failure is the one to report
            container.close()


@contextmanager
def audio_stream(file: BinaryIO, format: Format = FORMATS["wav"]) -> Iterator[Add]:
    """For a pipe: each piece is passed on at once, and the header gives no length."""
    encoder = AudioEncoder(format)

    def send(content: bytes) -> None:
        file.write(content)
        file.flush()

    yield lambda pcm: send(encoder.add(pcm))
    send(encoder.finish())


def write_subtitles(path: Path, cues: Sequence[Span]) -> None:
    web = path.suffix.lower() == ".vtt"

    entries = ["WEBVTT\n\n"] * web
    for number, cue in enumerate(cues, 1):
        # SubRip has no escapes, so what a player would take for a tag or for times is broken by a joiner of no width.
        text = escape(cue.text, quote=False) if web else re.sub(r"<(?=\S)|\{(?=\\)|--(?=>)", "\\g<0>\u2060", cue.text)
        times = f"{clock(cue.start)} --> {clock(cue.end)}".replace(".", "." if web else ",")
        entries.append(f"{number}\n{times}\n{text}\n\n")
    write_file(path, "".join(entries))


def _describe(container: Any, format: Format, tags: Tags) -> list[Any]:
    """Put the tags in the container's header. Returns the cover's packet, where it is a stream of its own."""
    import av

    if format.container == "mp3":  # room for `id3_frames`
        container.container_options["metadata_header_padding"] = str(len(id3_frames(tags)))
        return []
    container.metadata.update(tags.texts)
    if format is _MP4:
        container.container_options["brand"] = "M4A "
        container.set_chapters([_chapter(number, span) for number, span in enumerate(tags.chapters)])
        if len(tags.chapters) > NERO_CHAPTERS:
            container.container_options["movflags"] = "disable_chpl"
    else:
        container.metadata.update(vorbis_chapters(tags.chapters))
    if tags.cover is None:
        return []
    if format.container == "ogg":
        container.metadata.update(vorbis_cover(tags.cover))
        return []
    with av.open(io.BytesIO(tags.cover.content)) as picture:
        stream = container.add_stream_from_template(picture.streams.video[0])
    stream.disposition, stream.metadata["comment"] = av.stream.Disposition.attached_pic, "Cover (front)"
    packet = av.Packet(tags.cover.content)
    packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1, 1000)
    return [packet]


def _chapter(number: int, span: Span) -> dict[str, Any]:
    start, end = milliseconds(span)
    return {"id": number, "start": start, "end": end, "time_base": Fraction(1, 1000), "metadata": {"title": span.text}}
