"""A checked request for a transcript, and the chunks that answer it."""

from __future__ import annotations

from dataclasses import dataclass, field

from zerostream.core.events import Chunk
from zerostream.core.requests import Request
from zerostream.media.recordings import Recording, Samples
from zerostream.media.subtitles import SUBTITLES, TranscriptSegment
from zerostream.workloads.transcription.passages import Passage


@dataclass(frozen=True, kw_only=True)
class TranscriptionRequest(Request):
    """With `fixed_length`, its `sample` is heard again and again until `max_steps`, with no wait for a reader."""

    sound: tuple[Passage, ...] | Recording | Samples = field(compare=False, repr=False)
    """The passages of a short recording. A long one is read as it is needed."""
    sample: Samples = field(compare=False, repr=False)
    """The recording's first window."""
    seconds: float
    """Of a long file, what its header says."""
    language: str | None
    task: str = "transcribe"
    prompt: tuple[int, ...] = ()
    temperature: float = 0.0
    vad: bool = True
    retries: bool = True
    word_times: bool = False
    reference_text: str | None = None
    format: str = "text"
    notes: tuple[str, ...] = ()
    """What checking found that the receipt should say."""
    tracks: int = 1

    @property
    def scored(self) -> bool:
        """A comparison gives each arm's word error rate without being asked."""
        return self.reference_text is not None

    @property
    def keeps_words(self) -> bool:
        return self.word_times or self.format in SUBTITLES

    @property
    def long(self) -> bool:
        return not isinstance(self.sound, tuple)


@dataclass(frozen=True)
class TranscriptChunk(Chunk):
    """Chunks with no text count the tokens as they are drawn. A window's segments follow, one to a chunk."""

    text: str = ""
    """The chunks' texts join to the transcript, in the request's format."""
    segment: TranscriptSegment | None = None
    cut: bool = False
    """The token limit ended the transcript here."""
    position: float | None = None
    """The seconds of the recording that are done, where that has changed."""
