"""Cutting a recording into passages for Whisper as it is decoded, and finding a passage's times in the recording."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zerostream.media.recordings import Samples
from zerostream.media.subtitles import Word
from zerostream.workloads.transcription.voice_activity import FRAME, SAMPLE_RATE, Endpointer, VoiceDetector

WINDOW = 30 * SAMPLE_RATE
BEFORE, AFTER, KEPT_PAUSE, LONGEST = (round(seconds * SAMPLE_RATE) for seconds in (0.4, 0.4, 2.0, 28.0))
"""Speech is given to Whisper with a little of what is before and after it, and with its short pauses. Speech that goes
on for longer than the last is cut where it is faintest."""
SILENCE_SECONDS = 0.5
"""A passage may end at so long a pause. Shorter ones come in the middle of a phrase."""


class SpeechSpan(NamedTuple):
    """A stretch of speech, in samples."""

    start: int
    end: int
    shift: int
    """From its place in the passage to its place in the recording."""


@dataclass(frozen=True)
class Passage:
    """Sound that is transcribed by itself. One with no samples only says that the recording has been read so far."""

    samples: Samples = field(repr=False)
    position: int
    """How much of the recording lies behind it, in samples."""
    spans: tuple[SpeechSpan, ...] = ()
    """Where its speech is. With none, it is the recording as it is, from the start."""
    continued: bool = False
    """The next one is more of the same."""
    peak: float | None = None
    """The highest log-mel value of the recording, where that is more than one window."""

    def place(self, start: float, end: float) -> tuple[float, float]:
        """The recording's times for these seconds of the passage, kept within the speech that they overlap most."""
        if not self.spans:
            return round(start, 2), round(end, 2)
        low, high = start * SAMPLE_RATE, end * SAMPLE_RATE
        span = max(self.spans, key=lambda span: min(high, span.end) - max(low, span.start))
        low, high = ((min(max(at, span.start), span.end) + span.shift) / SAMPLE_RATE for at in (low, high))
        return round(low, 2), round(high, 2)

    def placed(self, words: Sequence[Word]) -> list[Word]:
        """A segment's words at the recording's times.

        A word's time begins where the last one's ends, so one that opens a phrase takes in the pause before it. If it
        reaches the speech after that pause, it belongs there, however much it overlaps what came before.
        """
        found = []
        for at, word in enumerate(words):
            opens = word.text[-1:].isalnum() and at + 1 < len(words) and not (at and words[at - 1].text[-1:].isalnum())
            reached = [span.start / SAMPLE_RATE for span in self.spans if opens and span.start < word.end * SAMPLE_RATE]
            found.append(Word(*self.place(max([word.start, *reached]), word.end), word.text))
        return found

    def speech_after(self, sample: int) -> float:
        """In seconds."""
        return sum(max(0, span.end - max(span.start, sample)) for span in self.spans) / SAMPLE_RATE

    def between(self, start: float, end: float) -> Passage:
        """Its part that has the speech between these seconds of the recording."""
        low, high = round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)
        inside = [(max(first, low - shift), min(last, high - shift), shift) for first, last, shift in self.spans]
        if not (inside := [span for span in inside if span[0] < span[1]]):
            return Passage(self.samples[:0], high)
        offset = inside[0][0]
        spans = tuple(SpeechSpan(first - offset, last - offset, shift + offset) for first, last, shift in inside)
        return Passage(self.samples[offset : inside[-1][1]], high, spans)


def unbroken(blocks: Iterable[Samples], peak: float | None) -> Iterator[Passage]:
    """The whole recording, as one passage in pieces."""
    held, position = np.zeros(0, np.float32), 0
    for block in blocks:
        if len(held) > WINDOW:
            yield Passage(held, position, continued=True, peak=peak)
            held = held[:0]
        held, position = np.concatenate([held, block]) if len(held) else block, position + len(block)
    yield Passage(held, position, peak=peak)


def spoken(blocks: Iterable[Samples]) -> Iterator[Passage]:
    """The recording's speech, packed into passages that each fit a window."""
    detector, endpointer, packer = VoiceDetector(), Endpointer(silence_seconds=SILENCE_SECONDS), _Packer()
    likelihood, told = np.zeros(0, np.float32), 0
    for block in blocks:
        packer.hold(block)
        found = detector.feed(block)
        likelihood = np.concatenate([likelihood[-WINDOW // FRAME :], found])
        ended = [(each.start, each.end) for each in endpointer.feed(found) if each.end is not None]
        going_on = [(endpointer.start, None)] if endpointer.start is not None else []
        for start, end in (*ended, *going_on):
            start = max(start, packer.taken)
            while (end or endpointer.position) - start > LONGEST:
                first = len(likelihood) - (endpointer.position - start - LONGEST // 2) // FRAME
                faintest = np.convolve(likelihood[first : first + LONGEST // 2 // FRAME], np.ones(3), "valid").argmin()
                cut = endpointer.position - (len(likelihood) - first - int(faintest) - 1) * FRAME
                yield from packer.add(start, cut, 0)
                start = cut
            if end is not None and end > start:
                yield from packer.add(start, end, AFTER)
        packer.drop_before(endpointer.position if endpointer.start is None else endpointer.start)
        if endpointer.position - max(told, packer.taken) > WINDOW:
            yield from packer.flush()
            yield Passage(block[:0].copy(), told := endpointer.position)
    for last in endpointer.end():
        if last.end is not None and last.end > packer.taken:
            yield from packer.add(max(last.start, packer.taken), last.end, AFTER)
    yield from packer.flush()
    yield Passage(np.zeros(0, np.float32), packer.read)


class _Packer:
    """Holds the part of the recording that may yet be wanted, and the passage that is being filled."""

    def __init__(self) -> None:
        self.read = self.taken = 0
        self._held = np.zeros(0, np.float32)
        self._parts: list[Samples] = []
        self._spans: list[SpeechSpan] = []

    def hold(self, block: Samples) -> None:
        self._held, self.read = np.concatenate([self._held, block]), self.read + len(block)

    def drop_before(self, position: int) -> None:
        self._held = self._held[-(self.read - max(position, self.taken) + KEPT_PAUSE) :]

    def add(self, start: int, end: int, after: int) -> Iterator[Passage]:
        low, high = self.taken if start - self.taken <= KEPT_PAUSE else start - BEFORE, min(end + after, self.read)
        if sum(map(len, self._parts)) + high - low > WINDOW:
            yield from self.flush()
        low, offset = low if self._parts else max(low, start - BEFORE), self.read - len(self._held)
        shift = low - sum(map(len, self._parts))
        self._spans.append(SpeechSpan(start - shift, end - shift, shift))
        self._parts.append(self._held[low - offset : high - offset].copy())
        self.taken = high

    def flush(self) -> Iterator[Passage]:
        if self._parts:
            passage = Passage(np.concatenate(self._parts), self.taken, tuple(self._spans))
            self._parts, self._spans = [], []
            yield passage
