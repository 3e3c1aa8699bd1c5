"""From the takes to the finished file, which is encoded while later takes are still being made."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from zerostream.media.audio_files import Add, audio_file
from zerostream.media.tags import Cover, Span, Tags
from zerostream.pipelines.narration.mixing import Mixer, chapters, from_pcm, timeline
from zerostream.pipelines.narration.takes import Takes
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import CODEBOOKS, FRAME_SAMPLES


class Assembly:
    def __init__(self, takes: Takes, add: Add) -> None:
        self._takes, self._add, self._script = takes, add, takes.request.script
        self._mixer, self._due = Mixer(self._script, takes.request.limit), deque(self._script.said)
        self._frames: list[int] = []

    @classmethod
    @contextmanager
    def into(cls, out: Path, takes: Takes, cover: Cover | None = None) -> Iterator[Assembly]:
        """`out` is written when the block ends well."""
        script = takes.request.script
        tags = Tags(script.title or out.stem, script.author, cover)
        most = timeline(script, [takes.request.segments[index].cap for index in script.said])[-1].end
        with audio_file(out, tags, most) as add:
            yield (assembly := cls(takes, add))
            while assembly.advance():
                pass
            tags.chapters = chapters(script, assembly.spans)

    @property
    def spans(self) -> list[Span]:
        """Of the lines that are in so far."""
        return timeline(self._script, self._frames)

    def keep(self, chunk: AudioChunk) -> None:
        """Save a chunk of a missing line. When that ends it, the file gets every line up to the next missing one."""
        self._takes.keep(chunk)
        while not chunk.steps and self.advance():
            pass

    def advance(self) -> bool:
        """Add the next line, if its take is there."""
        if self._mixer.cut or not self._due or self._due[0] not in self._takes.frames:
            return False
        index, before = self._due.popleft(), self._mixer.frames
        samples, codes = from_pcm(self._takes.read(index)), np.empty((0, CODEBOOKS), np.int64)
        for chunk in self._mixer.add(
            AudioChunk(len(samples) // FRAME_SAMPLES, samples, codes, segment=index + 1), True
        ):
            self._add(chunk.pcm())
        self._frames.append(self._mixer.frames - before)
        return True
