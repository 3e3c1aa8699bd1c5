"""From the takes of a script's lines to one recording: at its speed, with its pauses, and the time of every line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from zerostream.media.encoders import Tempo
from zerostream.media.script import Script
from zerostream.media.tags import Span
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import FRAME_SAMPLES, SAMPLE_RATE


class Stretcher:
    """`Tempo`, trimmed or padded to exactly the length that the speed implies, so that times can be known ahead."""

    def __init__(self, speed: float) -> None:
        self._speed, self._tempo, self._held = speed, Tempo(speed), b""
        self._frames = self._given = 0

    @property
    def samples(self) -> int:
        """In all, once the last chunk has come."""
        return _length(self._frames, self._speed)

    def add(self, chunk: AudioChunk, last: bool) -> AudioChunk:
        self._frames += chunk.steps
        if self._speed == 1:
            return chunk
        self._held += self._tempo.add(chunk.pcm()) + (self._tempo.finish() if last else b"")
        due = 2 * self.samples - self._given
        pcm, self._held = self._held[:due].ljust(due if last else 0, b"\0"), self._held[due:]
        self._given += len(pcm)
        return replace(chunk, samples=from_pcm(pcm))


class Mixer:
    """Takes the lines' chunks in order, until it is `cut` by the `limit` on frames."""

    def __init__(self, script: Script, limit: int | None) -> None:
        self.script, self.limit, self.frames = script, limit, 0
        self._pace: Stretcher | None = None

    @property
    def cut(self) -> bool:
        return self.frames == self.limit

    def add(self, chunk: AudioChunk, last: bool) -> Iterator[AudioChunk]:
        """`last` says that the chunk ends its line. A pause comes out as chunks of no steps."""
        if self._pace is None:
            self._pace = Stretcher(self.script.speed)
            yield from _silence(self.script.lines[chunk.segment - 1].pause, chunk)
        steps = min(chunk.steps, self.limit - self.frames) if self.limit else chunk.steps
        self.frames += steps
        samples, codes = chunk.samples[: steps * FRAME_SAMPLES], chunk.codes[:steps]
        paced = self._pace.add(
            replace(chunk, steps=steps, samples=samples, codes=codes, cut=self.cut), last or self.cut
        )
        if steps or len(paced.samples):
            yield paced
        if last:
            self._pace = None
            if chunk.segment == len(self.script.lines) and not self.cut:
                yield from _silence(self.script.closing_pause, chunk)


def timeline(script: Script, frames: Sequence[int]) -> list[Span]:
    """Where a `Mixer` puts lines of these lengths."""
    spans, end = [], 0
    for line, count in zip(script.said.values(), frames, strict=False):
        start = end + round(line.pause * SAMPLE_RATE)
        end = start + _length(count, script.speed)
        spans.append(Span(start, end, line.written))
    return spans


def length(script: Script, spans: Sequence[Span]) -> int:
    """Of the whole recording, in samples."""
    closing = round(script.closing_pause * SAMPLE_RATE) if len(spans) == len(script.said) else 0
    return (spans[-1].end if spans else 0) + closing


def chapters(script: Script, spans: Sequence[Span]) -> list[Span]:
    """They cover the whole recording."""
    times = {index: span.start for index, span in zip(script.said, spans, strict=False)}
    heard = [chapter for chapter in script.chapters if chapter.lines[0] in times]
    edges = [0, *(times[chapter.lines[0]] for chapter in heard[1:]), length(script, spans)]
    return [Span(start, end, chapter.title) for chapter, (start, end) in zip(heard, pairwise(edges), strict=True)]


def from_pcm(pcm: bytes) -> np.ndarray:
    return np.frombuffer(pcm, "<i2").astype(np.float32).clip(-32767) / 32767


def emptied(chunk: AudioChunk) -> AudioChunk:
    return replace(chunk, steps=0, samples=chunk.samples[:0], codes=chunk.codes[:0])


def _length(frames: int, speed: float) -> int:
    return round(frames * FRAME_SAMPLES / speed)


def _silence(seconds: float, beside: AudioChunk) -> Iterator[AudioChunk]:
    samples, most = round(seconds * SAMPLE_RATE), 2 * SAMPLE_RATE
    for start in range(0, samples, most):
        yield replace(emptied(beside), samples=np.zeros(min(most, samples - start), np.float32), cut=False)
