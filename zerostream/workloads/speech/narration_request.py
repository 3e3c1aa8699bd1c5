"""A narration's request: its script, with each line ready to be spoken as a session of its own."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from zerostream.core.errors import RequestError
from zerostream.media.direction import Entries, Pronunciations, read_cast
from zerostream.media.documents import plain, read_document
from zerostream.media.documents.document import Document
from zerostream.media.documents.typesetting import untypeset
from zerostream.media.encoders import FASTEST, SLOWEST
from zerostream.media.script import PAUSE_MARK, Script, write_script
from zerostream.media.text import MAX_CHARACTERS, MAX_FILE_BYTES, checked_words
from zerostream.workloads.speech.cloning.voice import Voice, read_voice
from zerostream.workloads.speech.parameters import SpeechParameters
from zerostream.workloads.speech.request import MAX_ANCHOR_FRAMES, Segment, SpeechRequest, runaway_cap

R = TypeVar("R", bound=SpeechRequest)


@dataclass(frozen=True, kw_only=True)
class NarrationRequest(SpeechRequest):
    """As a plain request, which is how a comparison runs it, it is the narrator saying every line with no pauses."""

    script: Script
    voices: Mapping[str | None, SpeechRequest]
    """For the narrator and for each of the cast, a request that lacks only its text."""
    retakes: Mapping[str, int] = field(default_factory=dict)
    """How often a line has been retaken, by its name."""

    @classmethod
    def of(
        cls,
        script: Script,
        voices: Mapping[str | None, SpeechRequest],
        encoders: Mapping[str | None, Callable[[str], list[int]]],
        max_frames: int | None,
    ) -> NarrationRequest:
        narrator, segments = voices[None], []
        around = {name: len(voice.prompt) - len(voice.segments[0].tokens) for name, voice in voices.items()}
        for line in script.lines:
            tokens = tuple(encoders[line.speaker](line.text))
            cap = runaway_cap(len(tokens), around[line.speaker] + len(tokens), voices[line.speaker].segment_frames)
            segments.append(Segment(line.text, tokens, cap))
        request = converted(narrator, cls, script=script, voices=voices)
        if (anchor := request.anchor) is not None:
            segments[anchor] = replace(segments[anchor], cap=min(segments[anchor].cap, MAX_ANCHOR_FRAMES))
        cap = sum(segment.cap for segment in segments)
        return replace(request, segments=tuple(segments), max_steps=min(cap, int(max_frames or cap)))

    @cached_property
    def limit(self) -> int | None:
        """The frame limit, if it can cut the speech short."""
        return self.max_steps if self.max_steps < self.cap else None

    @cached_property
    def anchor(self) -> int | None:
        """A designed narrator's first line. The later ones continue it, or each would invent another voice."""
        own = (index for index, line in enumerate(self.script.lines) if line.speaker is None)
        return next(own, None) if self.direction.speaker is None else None

    @cached_property
    def names(self) -> list[str]:
        """For each line, a name that stays the same when other lines are edited, added or taken out."""
        seen, names = Counter[tuple[str | None, str]](), []
        for line in self.script.lines:
            seen[line.speaker, line.written] += 1
            names.append(digest(line.speaker, line.written, seen[line.speaker, line.written]))
        return names

    def take(self, index: int, original: bool = False) -> SpeechRequest:
        """The request for one line: for its latest take, or its `original` one."""
        name, segment = self.names[index], self.segments[index]
        retakes = 0 if original else self.retakes.get(name, 0)
        return replace(
            self.voices[self.script.lines[index].speaker],
            segments=(segment,),
            seed=seed_from(self.seed, name, retakes) if index or retakes else self.seed,
            max_steps=min(segment.cap, self.max_steps),
            fixed_length=self.fixed_length,
            chunk_frames=self.chunk_frames[-1:] if index else self.chunk_frames,
            # Only the batched path has one result whatever else is running, and is quick with many.
            path="batched" if self.path == "auto" else self.path,
        )


@dataclass(frozen=True, kw_only=True)
class PacedRequest(SpeechRequest):
    """A plain text at another speed."""

    speed: float


def converted(request: SpeechRequest, kind: type[R], **more: Any) -> R:
    return kind(**{each.name: getattr(request, each.name) for each in fields(SpeechRequest)}, **more)


def script_for(given: SpeechParameters, limit: int) -> Script | None:
    """None for a plain string: one with no pause written in it, no cast and no pronunciations."""
    if not SLOWEST <= given.speed <= FASTEST:
        raise RequestError(f"The speed must be from {SLOWEST:g} to {FASTEST:g}, not {str(given.speed)[:20]}.")
    if given.file and given.text:
        raise RequestError("Give a text or a text file, not both.")
    cast, pronounce, text = read_cast(given.cast), Pronunciations(given.say), given.text
    if given.file:
        document = read_document(given.file, limit)
    elif not (cast or pronounce or (isinstance(text, str) and PAUSE_MARK.search(text[:MAX_FILE_BYTES]))):
        return None
    elif isinstance(text, str):
        checked_words(text, "text", MAX_CHARACTERS)
        document = Document(untypeset(list(plain.blocks(text))))
    else:
        raise RequestError("A text that is streamed in takes no cast and no pronunciations.")
    return write_script(document, language_of(given), cast, pronounce, given.speed)


def language_of(given: SpeechParameters) -> str:
    return (given.language or "auto").strip().lower()


def read_roles(cast: Entries) -> dict[str, str | Voice]:
    return {name: read_voice(role) if isinstance(role, Path) else role for name, role in read_cast(cast).items()}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def seed_from(*parts: object) -> int:
    return int(digest(*parts), 16) % 2**31
