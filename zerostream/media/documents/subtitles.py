"""SubRip and WebVTT, through FFmpeg's parsers. Cues are joined into sentences again."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from html import unescape
from pathlib import Path

import av

from zerostream.core.errors import RequestError
from zerostream.media.documents.document import MAX_TEXT_BYTES, Block, Document, Kind
from zerostream.media.documents.numbers import raised
from zerostream.media.documents.typesetting import ends_sentence
from zerostream.media.text import read_text

PARAGRAPH_GAP = 2.0
"""Seconds between cues."""

_TIMES = re.compile(r"\d:\d[\d:.,]{0,12} *--?>.*")
_VOICE = re.compile(r"<v[.\w-]* ([^<>]*)>")
_MARKUP = re.compile(r"<rt>[^<]*|<(?!break\b)/?[A-Za-z\d][^<>]*>|\{\\[^{}]*\}|[♪♫]")
_RAISED = re.compile(r"<sup>([^<>]*)</sup>")
_TURN = re.compile(r"(?:[-–—](?![\d-])|>>)\s*")


def read(path: Path) -> Document:
    turns: list[tuple[str | None, list[str]]] = []
    last_end, last_line = 0.0, ""
    text = read_text(path, MAX_TEXT_BYTES)
    rolling = re.search(r"<\d[\d:.]+><c>", text)  # automatic captions show each line again, above the next
    for start, end, cue in _cues(text, "srt" if path.suffix.lower() == ".srt" else "webvtt"):
        speaker, apart = None, start - last_end >= PARAGRAPH_GAP
        for marked in cue.splitlines():
            if voice := _VOICE.search(marked):
                speaker = unescape(voice[1]).strip()
            marked = _RAISED.sub(lambda found: raised(found[1], found.string[: found.start()]), marked)
            line = unescape(_MARKUP.sub("", re.sub(r"\\[Nnh]|<br ?/?>", " ", marked))).strip()
            if not line or (rolling and line == last_line):
                continue
            dash = _TURN.match(line)
            if not turns or speaker != turns[-1][0] or ((dash or apart) and ends_sentence(last_line)):
                turns.append((speaker, []))
            turns[-1][1].append(line[dash.end() :] if dash else line)
            apart, last_line, last_end = False, line, end
    return Document([Block(Kind.PARAGRAPH, "\n".join(lines), speaker) for speaker, lines in turns])


def _cues(text: str, kind: str) -> Iterator[tuple[float, float, str]]:
    """FFmpeg takes times that it cannot read for words, and stops at a stray line. Neither may pass unnoticed."""
    text = re.sub(r"\r\r?\n|\r", "\n", text)
    text = re.sub(r"(-->.{0,200}\n) \n", r"\1", text)  # YouTube starts a cue with a line of one space
    content = "\n".join(line.strip() for line in text.strip().split("\n")).encode() + b"\n"
    reached = 0
    try:
        with av.open(io.BytesIO(content), "r", format=kind) as container:
            for packet in container.demux():
                if packet.pts is not None and packet.time_base is not None:
                    cue, start = bytes(packet).decode(), packet.pts * packet.time_base
                    _refuse_times_in(cue)
                    reached = max(reached, packet.pos or 0)
                    yield float(start), float(start + (packet.duration or 0) * packet.time_base), cue
    except av.FFmpegError as error:
        raise RequestError(f"The subtitles are damaged: {error.strerror}.") from error
    if kind == "webvtt":
        _refuse_times_in(content[reached:].decode(errors="ignore").partition("\n")[2])
    if not reached and text.strip() and not _TIMES.search(text):
        raise RequestError("The subtitles have no cues: if the file is plain text, name it .txt.")


def _refuse_times_in(text: str) -> None:
    if found := re.search(rf"(?m)^\d*{_TIMES.pattern}", text):
        raise RequestError(f"The subtitles are damaged at or just before {found[0][:40]!r}.")
