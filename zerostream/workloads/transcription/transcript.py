"""The host's side of a transcription: it hands out passages, which may be heard side by side, and tells their results
in order. What it tells never depends on how they were timed, so a request that starts again repeats its chunks.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

from zerostream.core.events import Ending, Event, Step
from zerostream.media import subtitles
from zerostream.media.recordings import clock_time
from zerostream.media.subtitles import TranscriptSegment
from zerostream.workloads.transcription.attempt import Attempt
from zerostream.workloads.transcription.hearing import Heard, Hearing, Language
from zerostream.workloads.transcription.parameters import MAX_HOURS
from zerostream.workloads.transcription.passages import Passage
from zerostream.workloads.transcription.reading import ReadAhead, Reading
from zerostream.workloads.transcription.request import TranscriptChunk as TranscriptChunk
from zerostream.workloads.transcription.request import TranscriptionRequest
from zerostream.workloads.transcription.rivals import Rival
from zerostream.workloads.transcription.vocabulary import Vocabulary
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

ErrorRate = Callable[[str, str, str | None], float | None]
"""From the true words, the transcript and its language."""
WAIT_SECONDS = 0.004
"""How soon a session that waits for its recording looks again."""
NAMED_DOUBTS = 5
STEP = Step()


class Transcript:
    """An engine runs each `next_hearing`, and passes on the `events`. A chunk counts up to `stride` tokens.

    Random weights have no `error_rate`, and none of their words is more doubtful than another.
    """

    def __init__(
        self,
        request: TranscriptionRequest,
        vocabulary: Vocabulary,
        bands: int,
        error_rate: ErrorRate | None,
        stride: int = 1,
    ) -> None:
        self.request = request if error_rate else replace(request, retries=False)
        self.vocabulary, self.error_rate, self.stride = vocabulary, error_rate, stride
        self.language = Language(request.language, request.language is not None)
        self.segments: list[TranscriptSegment] = []
        self.doubts: list[dict[str, Any]] = []
        self.steps = self.windows = self.retries = 0
        self.position, self.over = 0.0, False
        self._hearings, self._exhausted = deque[Hearing](), False
        self._opened, self._counted, self._untold, self._cues = False, 0, 0, 0
        self._next: Hearing | None = None
        self._reader: ReadAhead | None = None
        self._passages: Iterator[Passage | None]
        if request.fixed_length:
            self._passages = repeat(Passage(request.sample, 0))
        elif isinstance(request.sound, tuple):
            self._passages = iter(request.sound)
        else:
            self._passages = self._reader = ReadAhead(Reading(request.sound, request.vad, bands))

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).lstrip()

    def has_more(self) -> bool:
        """Whether a passage can be begun now."""
        last, repeats = self._hearings[-1] if self._hearings else None, self.request.fixed_length
        if last and not last.over and (last.passage.continued or repeats or not self.language.settled):
            return False
        while self._next is None and (passage := self._take()) is not None:
            self._next = Hearing(passage, self.request, self.vocabulary, self.language, self._room, self._take)
            if not len(passage.samples):
                self._next.log.append(Heard([], passage.position / SAMPLE_RATE))
                self._hearings.append(self._next)
                self._next.over, self._next = True, None
        return self._next is not None

    def next_hearing(self) -> Hearing | None:
        """None if there is none for now."""
        if not self.has_more() or (hearing := self._next) is None:
            return None
        self._hearings.append(hearing)
        self._next = None
        return hearing

    def events(self) -> list[Event]:
        """All that can be told now. The last event of all is an `Ending`."""
        events: list[Event] = []
        if not self._opened and (header := subtitles.HEADERS.get(self.request.format)):
            events.append(TranscriptChunk(0, header))
        self._opened = True
        while self._hearings and not self.over:
            hearing = self._hearings[0]
            if not hearing.log:
                if not hearing.over:
                    return events
                self._hearings.popleft()
            elif isinstance(entry := hearing.log[0], Heard):
                events += self._tell(entry)
                hearing.log.popleft()
            else:
                events += self._count(entry)
                if self.steps == self.request.max_steps:
                    events += self._tell(Heard(hearing.partial(entry, self._counted), self.position))
                    return [*events, *self._end("max_tokens")]
                if not entry.over:
                    return events
                self._counted = 0
                hearing.log.popleft()
        if self._exhausted and not self.over:
            events += self._end("max_length" if self._reader and self._reader.reading.overlong else "end_of_recording")
        return events

    def close(self) -> None:
        self._hearings.clear()  # they refer back to it
        self._next = None
        if self._reader:
            self._reader.close()

    def details(self) -> dict[str, object]:
        request = self.request
        return {
            "text": self.text,
            "language": self.language.code,
            "task": request.task,
            "audio_seconds": round(self.position if self._exhausted and self.over else request.seconds, 2),
            "tracks": request.tracks,
            "windows": self.windows,
            "retries": self.retries,
            "doubtful": self.doubts,
            "segments": [segment.to_json() for segment in self.segments],
        }

    def _take(self) -> Passage | None:
        try:
            return None if self._exhausted else next(self._passages)
        except StopIteration:
            self._exhausted = True
            return None

    def _room(self) -> int:
        """The most tokens that an attempt may take. One that runs beside others is cut when it comes to be told."""
        if not self.request.fixed_length:
            return self.request.max_steps
        untold = sum(
            len(each.tokens) for hearing in self._hearings for each in hearing.log if isinstance(each, Attempt)
        )
        return max(1, self.request.max_steps - self.steps - untold + self._counted)

    def _count(self, attempt: Attempt) -> Iterator[Event]:
        while self._counted < len(attempt.tokens) and self.steps < self.request.max_steps:
            if not (self._counted or isinstance(attempt, Rival)):
                self.windows, self.retries = self.windows + (not attempt.retry), self.retries + attempt.retry
            self._counted, self.steps, self._untold = self._counted + 1, self.steps + 1, self._untold + 1
            yield STEP
            if (self.steps - 1) % self.stride == 0:
                yield self._chunk()

    def _tell(self, heard: Heard) -> Iterator[Event]:
        said = [segment for segment in heard.segments if segment.text.strip()]
        if said and heard.doubt and self.error_rate:
            self.doubts.append({"start": said[0].start, "end": said[-1].end, "reason": heard.doubt})
        for segment in said:
            self.segments.append(segment := replace(segment, number=len(self.segments) + 1))
            yield self._chunk(text=segment.written(self.request.format, self._cues + 1), segment=segment)
            self._cues += len(segment.cues()) if self.request.format == "srt" else 0
        self.position = max(self.position, heard.position)
        yield self._chunk(position=round(self.position, 2))

    def _chunk(self, **content: Any) -> TranscriptChunk:
        steps, self._untold = self._untold, 0
        return TranscriptChunk(steps, **content)

    def _end(self, reason: str) -> list[Event]:
        request, self.over = self.request, True
        self._exhausted &= reason != "max_tokens"
        losses = self._reader.reading.losses.notes() if self._reader else []
        details, notes = self.details(), [*request.notes, *losses]
        if reason == "max_length":
            notes.append(f"The recording goes on past the limit of {MAX_HOURS} hours, and the rest was not heard.")
        if reason == "max_tokens" and not request.fixed_length:
            notes.append("The token limit ended the transcript before the recording's end.")
        if request.vad and not self.steps:
            notes.append("No speech was found. If there is some, such as singing, turn voice activity detection off.")
        if self.doubts and not request.fixed_length:
            spans = [f"{clock_time(each['start'])} to {clock_time(each['end'] + 0.99)}" for each in self.doubts]
            more = f", and {len(spans) - NAMED_DOUBTS} more" if len(spans) > NAMED_DOUBTS else ""
            notes.append(f"The words are doubtful from {', '.join(spans[:NAMED_DOUBTS])}{more}.")
        if reason == "end_of_recording" and request.reference_text and self.error_rate:
            language = "en" if request.task == "translate" else request.language
            details["word_error_rate"] = rate = self.error_rate(request.reference_text, self.text, language)
            notes += [] if rate is None else [f"Word error rate: {rate:.1%}."]
        whole = {name: details[name] for name in ("text", "language", "task", "audio_seconds", "doubtful")}
        last = self._chunk(text=subtitles.footer(request.format, whole), cut=reason == "max_tokens")
        return [last, Ending(reason, details, " ".join(notes) or None)]


def wait_until(resume_at: float) -> None:
    """The scheduler steps no session before its time. A loop that does must not spin, or the reader would starve."""
    if (left := resume_at - time.perf_counter()) > 0:
        time.sleep(left)
