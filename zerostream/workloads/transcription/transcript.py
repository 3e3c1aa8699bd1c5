"""The host's side of a transcription: which window comes next, and the segments that its tokens make.

Whisper hears 30 s at a time, and puts a timestamp before and after each segment. A segment that it leaves open was cut
by the window's edge. That one is dropped, and the next window begins where the last whole segment ended.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

import numpy as np
from numpy.typing import NDArray

from zerostream.core.events import Chunk
from zerostream.core.requests import Request
from zerostream.media.subtitles import TranscriptSegment
from zerostream.workloads.transcription.vocabulary import Vocabulary

SAMPLE_RATE, FRAMES_PER_SECOND, WINDOW_FRAMES = 16_000, 100, 3000
FRAMES_PER_TIMESTAMP = 2
SILENT = 0.0
"""A window with no feature above this, which is a tone at about -65 dBFS, is skipped: Whisper would make words up."""


@dataclass(frozen=True, kw_only=True)
class TranscriptionRequest(Request):
    """With `fixed_length`, the recording is heard again and again until `max_steps`."""

    features: NDArray[np.float32] = field(compare=False, repr=False)
    """The log-mel spectrogram [mels, frames], padded to one window if it is shorter."""
    frames: int
    language: str | None
    prompt: tuple[int, ...] = ()
    temperature: float = 0.0
    reference_text: str | None = None
    format: str = "text"

    @property
    def scored(self) -> bool:
        """A comparison gives each arm's word error rate without being asked."""
        return self.reference_text is not None


@dataclass(frozen=True)
class TranscriptChunk(Chunk):
    """One comes with each token. It is empty unless that token ends a segment."""

    text: str = ""
    """The chunks' texts join to the transcript, in the request's format."""
    segment: TranscriptSegment | None = None
    cut: bool = False
    """The token limit ended the transcript here."""


class Transcript:
    """For each `next_window`, an engine calls `add` with each token, up to the end token, and then `end_window`."""

    def __init__(self, request: TranscriptionRequest, vocabulary: Vocabulary) -> None:
        self.request, self.vocabulary, self.language = request, vocabulary, request.language
        self.segments: list[TranscriptSegment] = []
        self.steps = 0
        self._seek = 0
        self._tokens: list[int] = []
        """The window's, since its last whole segment."""
        self._closed: int | None = None
        """The frame at which that segment ended."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).lstrip()

    @property
    def finished(self) -> bool:
        return self._seek >= self.request.frames

    def next_window(self) -> NDArray[np.float32] | None:
        """Its features, which at the recording's end are fewer than a window's. None when there is no more to do."""
        request = self.request
        while request.fixed_length or not self.finished:
            self._seek = 0 if self.finished else self._seek
            window = request.features[:, self._seek : self._seek + WINDOW_FRAMES]
            if request.fixed_length or window.max() > SILENT:
                return window
            self._seek += WINDOW_FRAMES
        return None

    def add(self, token: int) -> TranscriptChunk:
        self.steps += 1
        if token == self.vocabulary.end:
            return TranscriptChunk(1)
        if token < self.vocabulary.first_timestamp or not self._tokens:
            self._tokens.append(token)
            return TranscriptChunk(1)
        self._closed = self._frame(token)
        return self._close(1, self._closed)

    def end_window(self) -> TranscriptChunk:
        chunk, following = TranscriptChunk(0), self._seek + WINDOW_FRAMES
        if self._tokens and self._closed is not None:
            following = self._closed
        elif self._tokens:  # speech that fills the window has no earlier place to go on from
            chunk = self._close(0, following)
        self._seek, self._tokens, self._closed = following, [], None
        return chunk

    def details(self) -> dict[str, object]:
        return {
            "text": self.text,
            "language": self.language,
            "audio_seconds": self.request.frames / FRAMES_PER_SECOND,
            "segments": [asdict(segment) for segment in self.segments],
        }

    def _frame(self, timestamp: int) -> int:
        return self._seek + (timestamp - self.vocabulary.first_timestamp) * FRAMES_PER_TIMESTAMP

    def _close(self, steps: int, end: int) -> TranscriptChunk:
        (opening, *words), self._tokens = self._tokens, []
        text = self.vocabulary.decode(words)
        if not text.strip():
            return TranscriptChunk(steps)
        start, stop = (min(frame, self.request.frames) / FRAMES_PER_SECOND for frame in (self._frame(opening), end))
        self.segments.append(segment := TranscriptSegment(len(self.segments) + 1, start, stop, text))
        return TranscriptChunk(steps, segment.written(self.request.format), segment)
