"""Finished files: audio in the format that its suffix names, with chapters and a title, and subtitles."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from html import escape
from pathlib import Path
from typing import Any, BinaryIO

from zerostream.core.outputs import is_device, replacing, write_file
from zerostream.media.encoders import FORMATS, SAMPLE_RATE, AudioEncoder, Format

_MP4 = replace(FORMATS["aac"], container="ipod", media_type="audio/mp4")
SUFFIXES = {**{f".{name}": FORMATS[name] for name in ("wav", "flac", "mp3", "opus")}, ".m4a": _MP4, ".m4b": _MP4}
SUBTITLES = (".srt", ".vtt")
WAV_SAMPLES = 2**31 - 64
"""Nearly 25 hours, which is all that a WAV's header can count. A longer one is written as RF64."""

Add = Callable[[bytes], object]
"""Takes 16-bit samples."""


@dataclass(frozen=True)
class Span:
    """A subtitle or a chapter, from one sample to another."""

    start: int
    end: int
    text: str


@contextmanager
def audio_file(
    path: Path, title: str = "", author: str = "", chapters: Sequence[Span] = (), samples: int = 0
) -> Iterator[Add]:
    """`path` is replaced only if the block ends well. `samples` is how many will come, if that may be very many."""
    format = SUFFIXES.get(path.suffix.lower(), FORMATS["wav"])
    with replacing(path) as file:
        if is_device(path):
            with audio_stream(file, FORMATS["aac"] if format is _MP4 else format) as add:
                yield add
            return
        encoder = AudioEncoder(format, file=Path(file.name))
        container = encoder.container
        if format is _MP4:  # about three times as quick as the default, which is meant for lower bit rates
            container.streams[0].codec_context.options["aac_coder"] = "fast"
        tags = {name: value for name, value in (("title", title), ("album", title), ("artist", author)) if value}
        if format.container in ("ogg", "flac"):
            container.metadata.update(tags | _vorbis_chapters(chapters))
        elif format.container != "wav":  # simple programs expect a WAV's samples straight after its header
            container.metadata.update(tags)
            container.set_chapters([_chapter(number, span) for number, span in enumerate(chapters)])
        elif samples > WAV_SAMPLES:
            container.container_options["rf64"] = "always"
        try:
            yield encoder.add
            encoder.finish()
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
        times = f"{_time(cue.start)} --> {_time(cue.end)}".replace(".", "." if web else ",")
        entries.append(f"{number}\n{times}\n{text}\n\n")
    write_file(path, "".join(entries))


def _time(sample: int) -> str:
    seconds, ms = divmod(round(sample * 1000 / SAMPLE_RATE), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{ms:03}"


def _vorbis_chapters(chapters: Sequence[Span]) -> dict[str, str]:
    """FFmpeg would write these itself for Ogg, but half of them a second late."""
    tags: dict[str, str] = {}
    for number, span in enumerate(chapters[:1000]):
        tags |= {f"CHAPTER{number:03}": _time(span.start), f"CHAPTER{number:03}NAME": span.text}
    return tags


def _chapter(number: int, span: Span) -> dict[str, Any]:
    start, end = (sample * 1000 // SAMPLE_RATE for sample in (span.start, span.end))
    return {"id": number, "start": start, "end": end, "time_base": Fraction(1, 1000), "metadata": {"title": span.text}}
