"""A video request, and the timeline in it."""

from __future__ import annotations

import heapq
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass

from zerostream.core.errors import RequestError
from zerostream.core.requests import Request, checked_count, checked_text
from zerostream.workloads.video.config import (
    BLOCK_FRAMES,
    FPS,
    MAX_PIXELS,
    MAX_SIDE,
    MIN_SIDE,
    MISSING_FRAMES,
    PATCH,
    SIZES,
    frames_in,
)

DECODERS = ("taehv", "wan")
DEFAULT_SECONDS = 10
MAX_SECONDS = 3600
MAX_CHARACTERS = 4000
MAX_TIMELINE_CHARACTERS = 100_000

_LINE = re.compile(r"(?P<time>[0-9]{1,9}(\.[0-9]{1,9})?) ?s?(?P<cut> cut)? ?[:：] ?(?P<prompt>.+)", re.IGNORECASE)
_FROM_JSON = re.compile(r'\s*(?:"(\d.*)",?|(\d.*\\n[\d.]+(?: cut)?: .*))\s*')

_SIZE = re.compile(r"\s*([0-9]{1,9})\s*[x×*]\s*([0-9]{1,9})\s*", re.IGNORECASE)
MISPLACED_CUT = re.compile(r"[\[(]?cut( to)? ?([:：\])]|[-–—] )", re.IGNORECASE)


@dataclass(frozen=True)
class Cue:
    """A prompt, from `block` on. A cut forgets all that came before."""

    block: int
    tokens: tuple[int, ...]
    cut: bool
    prompt: str = ""


@dataclass(frozen=True, kw_only=True)
class VideoRequest(Request):
    """A step is a block."""

    cues: tuple[Cue, ...]
    decoder: str = DECODERS[0]
    steady: bool = False
    """For timing: begin with the window full of noise, and encode nothing."""
    picture: tuple[int, int] | None = None
    """Height and width, if they are not the model's own."""
    live: bool = False
    """Keep only just ahead of playback, and take prompts meanwhile."""


def blocks_for(seconds: float) -> int:
    """The fewest blocks that last as long."""
    return math.ceil((seconds * FPS + MISSING_FRAMES) / BLOCK_FRAMES)


def checked_blocks(seconds: object, blocks: object) -> int:
    if seconds is not None and blocks is not None:
        raise RequestError("Give the length in seconds or in blocks, not both.")
    if blocks is not None:
        return checked_count(blocks, "The number of blocks", highest=blocks_for(MAX_SECONDS))
    seconds = DEFAULT_SECONDS if seconds is None else seconds
    if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_SECONDS:
        raise RequestError(f"The length must be more than 0 and at most {MAX_SECONDS:,} seconds, not {seconds}.")
    return blocks_for(seconds)


def checked_size(size: str) -> tuple[int, int]:
    """Read `WIDTHxHEIGHT`, as height and width."""
    if not (match := _SIZE.fullmatch(size)):
        raise RequestError(f"The size must read WIDTHxHEIGHT, such as {SIZES[0]}, not {size[:40]!r}.")
    width, height = map(int, match.groups())
    sides = range(MIN_SIDE, MAX_SIDE + 1, PATCH)
    if width in sides and height in sides and width * height <= MAX_PIXELS:
        return height, width
    good = ((across, down) for across in sides for down in sides if across * down <= MAX_PIXELS)
    nearest = heapq.nsmallest(3, good, key=lambda each: math.dist(each, (width, height)))
    raise RequestError(
        f"The size {width}x{height} cannot be made: each side must be a multiple of {PATCH} from {MIN_SIDE} to "
        f"{MAX_SIDE}, with at most {MAX_PIXELS:,} pixels. The nearest are {', '.join(f'{w}x{h}' for w, h in nearest)}."
    )


def checked_timeline(timeline: object, blocks: int) -> list[tuple[int, str, bool]]:
    """Read lines of `SECONDS: PROMPT` or `SECONDS cut: PROMPT`, as (the nearest block, prompt, cut)."""
    if timeline is None or (isinstance(timeline, str) and not timeline.strip("\ufeff \t\r\n")):
        return []
    changes: list[tuple[int, str, bool]] = []
    lines = _unquoted(checked_text(timeline, "timeline", MAX_TIMELINE_CHARACTERS)).splitlines()
    for number, line in enumerate(lines, 1):
        if not (line := " ".join(line.split())):
            continue
        where = f"Line {number} of the timeline"
        if re.match(r"\d+:\d\d\b", line):
            raise RequestError(f"{where} gives minutes and seconds: give seconds alone, as in '90: it starts to snow'.")
        if not (match := _LINE.fullmatch(line)):
            raise RequestError(f"{where} must read 'SECONDS: PROMPT' or 'SECONDS cut: PROMPT'.")
        if MISPLACED_CUT.match(match["prompt"]):
            raise RequestError(
                f"{where} has 'cut' after the colon: to start a new scene, write '{match['time']} cut: PROMPT'."
            )
        block = round((float(match["time"]) * FPS + MISSING_FRAMES) / BLOCK_FRAMES)
        if block <= (changes[-1][0] if changes else 0):
            raise RequestError(
                f"{where} must come at least a block ({BLOCK_FRAMES / FPS} s) after the prompt before it."
            )
        if block >= blocks:
            raise RequestError(f"{where} comes too late: the last block starts at {frames_in(blocks - 1) / FPS:.2f} s.")
        changes.append(
            (block, checked_text(match["prompt"], f"prompt on line {number}", MAX_CHARACTERS), bool(match["cut"]))
        )
    return changes


def _unquoted(timeline: str) -> str:
    """One that was copied from a receipt's JSON has its line breaks escaped, and perhaps still its quotes."""
    if copied := _FROM_JSON.fullmatch(timeline):
        with suppress(ValueError):
            return checked_text(json.loads(f'"{copied[1] or copied[2]}"'), "timeline", MAX_TIMELINE_CHARACTERS)
    return timeline
