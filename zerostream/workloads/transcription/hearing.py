"""The host's side of one passage: which window comes next, whether to try it again, and the segments that it makes.

Whisper hears 30 s at a time, and puts a timestamp before and after each segment. A segment that it leaves open was cut
by the window's edge. That one is dropped, and the next window begins where the last whole segment ended.
"""

from __future__ import annotations

import hashlib
import re
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from zerostream.media.subtitles import TranscriptSegment, Word
from zerostream.workloads.transcription.alignment import UNSPACED, split_words, tightened
from zerostream.workloads.transcription.attempt import Attempt
from zerostream.workloads.transcription.features import (
    FRAMES_PER_SECOND,
    HOP,
    REACH,
    WINDOW_FRAMES,
    WINDOW_SAMPLES,
    AudioWindow,
)
from zerostream.workloads.transcription.passages import WINDOW, Passage
from zerostream.workloads.transcription.request import TranscriptionRequest
from zerostream.workloads.transcription.rivals import Rival, revised
from zerostream.workloads.transcription.vocabulary import Vocabulary
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

FRAMES_PER_TIMESTAMP = 2
SILENT = 10 ** (-60 / 20)
"""Even without detection, a window with no sample above this is skipped: Whisper would make words up."""
MOST_COMPRESSION, LEAST_LOGPROB, NO_SPEECH, WARMER = 2.4, -1.0, 0.6, 0.2
"""Whisper's own: text that compresses better has looped, tokens below that mean are unlikely, an unlikely window above
that probability of no speech is silence, and each try is so much warmer than the last."""
TRIES = round(1 / WARMER) + 1
CUT_SECONDS, MISSED_SECONDS = 0.3, 2.0
"""Detected speech after the last whole segment gets a window of its own if there is this much of it: the first where
Whisper says that it was cut short, and the second where it does not, or between two segments."""
FEWEST_RECOVERED = 6
"""Tokens."""
TELLING_SECONDS = 3.0
"""A language that was detected on less speech holds for that passage alone."""
PUNCTUATED_PROMPT, FEWEST_UNPUNCTUATED = " The following is a transcript, in full sentences.", 12
"""Whisper can lapse into the bare lower case of some of its training data. So many such words are heard again."""
PAUSE_SECONDS = 2.0
"""A segment is divided where so long a pause was taken out of it."""

Align = Callable[[Sequence[int], int, int], list[int]]
"""For the window just heard, from all its tokens, the number that open it and its positions of sound: the position at
which each of the other tokens ends."""


class Heard(NamedTuple):
    """A window's result. Its segments are not yet numbered."""

    segments: list[TranscriptSegment]
    position: float
    doubt: str | None = None


@dataclass
class Language:
    """The recording's, which all its passages share."""

    code: str | None
    settled: bool


class Hearing:
    """An engine runs each of `attempts`. Those, and what came of them, gather in `log` for the transcript.

    `more` gives the next piece of a passage that is continued, or None if that is not ready.
    """

    def __init__(
        self,
        passage: Passage,
        request: TranscriptionRequest,
        vocabulary: Vocabulary,
        language: Language,
        room: Callable[[], int],
        more: Callable[[], Passage | None],
    ) -> None:
        self.passage, self.request, self.vocabulary, self.language = passage, request, vocabulary, language
        self.log, self.over = deque[Attempt | Heard](), False
        self._room, self._more, self._code = room, more, language.code if language.settled else None
        self._samples, self._length = passage.samples, len(passage.samples)
        self._seek, self._recovers = 0, True

    def attempts(self, align: Align) -> Iterator[Attempt | None]:
        """Each must be over before the next is asked for. None means that it waits for the recording to be read."""
        while True:
            while self.passage.continued and self._length < self._seek * HOP + WINDOW_SAMPLES:
                if (piece := self._more()) is None:
                    yield None
                    continue
                kept = self._samples[max(0, len(self._samples) - (self._length - self._seek * HOP + REACH)) :]
                self.passage, self._samples = piece, np.concatenate([kept, piece.samples])
                self._length += len(piece.samples)
            if self._seek >= self._length // HOP:
                break
            window = self._window()
            if self.request.fixed_length or self.passage.spans or np.ptp(window.samples[REACH:-REACH]) > 2 * SILENT:
                yield from self._hear(window, align)
            else:
                self._seek += WINDOW_FRAMES
                self.log.append(Heard([], self._position()))
                yield None  # so that hours of silence do not hold up a step
        self._samples = self._samples[:0].copy()
        self.passage, self.over = replace(self.passage, samples=self._samples), True

    def partial(self, attempt: Attempt, tokens: int) -> list[TranscriptSegment]:
        """The whole segments among the first `tokens` of an attempt."""
        if isinstance(attempt, Rival):
            return self.partial(attempt.original, len(attempt.original.tokens))
        return [self._segment(attempt, *each) for each in self._closed(attempt.tokens[:tokens])]

    def _hear(self, window: AudioWindow, align: Align) -> Iterator[Attempt | None]:
        request, vocabulary = self.request, self.vocabulary
        if self._code is None:
            yield (probe := Attempt(window, [[vocabulary.start]], 0, vocabulary.end, asks_language=True))
            telling = self.passage.speech_after(0) >= TELLING_SECONDS and (probe.no_speech or 0) < NO_SPEECH
            self.language.code = next(code for code, token in vocabulary.languages.items() if token == probe.language)
            self.language.settled, self._code = telling or not self.passage.spans, self.language.code
        judged, tried = request.retries and not request.fixed_length, list[Attempt]()
        temperatures = [round(request.temperature + number * WARMER, 6) for number in range(TRIES if judged else 1)]
        for number, temperature in enumerate(each for each in temperatures if each <= 1):
            tried.append(attempt := (yield from self._try(window, request.prompt, temperature, number)))
            if judged and (attempt.no_speech or 0) > NO_SPEECH and attempt.avg_logprob < LEAST_LOGPROB:
                self._seek += WINDOW_FRAMES
                self.log.append(Heard([], self._position()))
                return
            if not (judged and self._doubt(attempt)):
                break
        else:
            attempt = max(tried, key=lambda each: (self._doubt(each) != "repeats itself", each.avg_logprob))
        may_prompt = judged and not request.prompt and (self._code == "en" or request.task == "translate")
        if may_prompt and not self._doubt(attempt) and _unpunctuated(text := self._text(attempt)):
            prompt = vocabulary.encode(PUNCTUATED_PROMPT)
            tried.append((yield from self._try(window, prompt, attempt.temperature, len(tried))))
            if not self._doubt(tried[-1]) and _punctuates(self._text(tried[-1]), text):
                attempt = tried[-1]
        if judged and attempt is tried[-1] and not attempt.temperature:
            attempt = yield from revised(attempt, self._closed(attempt.tokens), self.log.append)
        start, segments = self._position(), self._accept(attempt, align)
        if judged and self._recovers and self.passage.spans and request.task == "transcribe":
            segments = sorted([*segments, *(yield from self._recover(start, segments, align))], key=attrgetter("start"))
        if not request.keeps_words:
            segments = [replace(segment, words=()) for segment in segments]
        self.log.append(Heard(segments, self._position(), self._doubt(attempt)))

    def _try(
        self, window: AudioWindow, prompt: Sequence[int], temperature: float, number: int
    ) -> Generator[Attempt, None, Attempt]:
        request, vocabulary = self.request, self.vocabulary
        opening = vocabulary.opening(str(self._code), prompt, request.task)
        told = opening.index(vocabulary.start) + 1
        parts = [part for part in (opening[:told], opening[told:]) if part]
        place = f"{request.seed} {self.passage.spans[:1]} {self._seek} {number}"
        key = int.from_bytes(hashlib.blake2b(place.encode(), digest_size=7).digest())
        limit = min(vocabulary.capacity - len(opening), self._room())
        attempt = Attempt(
            window, parts, limit, vocabulary.end, self._seek, temperature, key, len(parts) > 1, retry=number > 0
        )
        self.log.append(attempt)
        yield attempt
        attempt.window = None
        return attempt

    def _recover(
        self, start: float, segments: list[TranscriptSegment], align: Align
    ) -> Generator[Attempt | None, None, list[TranscriptSegment]]:
        """Whisper may pass over a whole sentence, and be sure of the rest. Speech that got no words is heard alone."""
        found = list[TranscriptSegment]()
        for before, after in pairwise([TranscriptSegment(0, start, start, ""), *segments]):
            missed = self.passage.between(before.end, after.start)
            if not after.words or missed.speech_after(0) < MISSED_SECONDS:
                continue
            again = Hearing(missed, self.request, self.vocabulary, Language(self._code, True), self._room, self._more)
            again._recovers = False
            for attempt in again.attempts(align):
                self.log.extend([attempt] if attempt else [])
                yield attempt
            sure = [
                each for heard in again.log if isinstance(heard, Heard) and not heard.doubt for each in heard.segments
            ]
            if _adds_to(sure, before.text + after.text):
                found += sure
        return found

    def _accept(self, attempt: Attempt, align: Align) -> list[TranscriptSegment]:
        """Its whole segments. The next window is to begin after them."""
        tokens, seek = [token for token in attempt.tokens if token != attempt.end], self._seek
        bounds = self._closed(tokens)
        rest = bounds[-1][1] + 1 if bounds else 0
        resumed = seek + self._frames(tokens[rest - 1]) if bounds else None
        if resumed is not None and self.passage.spans:
            enough = CUT_SECONDS if tokens[rest:] else MISSED_SECONDS
            resumed = resumed if self.passage.speech_after(resumed * HOP) >= enough else None
        elif not tokens[rest:]:
            resumed = None
        if resumed is None and tokens[rest:]:  # there is no earlier place to go on from, or no need of one
            bounds.append((rest, len(tokens)))
        self._seek = seek + WINDOW_FRAMES if resumed is None else resumed
        segments = [self._segment(attempt, *each) for each in bounds]
        wanted = (self.request.keeps_words or self.passage.spans) and not self.request.fixed_length
        if wanted and any(segment.text.strip() for segment in segments):
            positions = max(1, min(WINDOW_FRAMES, self._length // HOP - seek) // FRAMES_PER_TIMESTAMP)
            opening = [token for part in attempt.opening for token in part]
            ends = align([*opening, *tokens], len(opening), positions)
            times = [(seek + end * FRAMES_PER_TIMESTAMP) / FRAMES_PER_SECOND for end in ends]
            said = [(each, first) for each, (first, _) in zip(segments, bounds, strict=True) if each.text.strip()]
            segments = [part for each, first in said for part in self._timed(each, times, first)]
        return segments

    def _closed(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """The places of each whole segment's two timestamps."""
        stamps = [at for at, token in enumerate(tokens) if token >= self.vocabulary.first_timestamp]
        return list(zip(stamps[::2], stamps[1::2], strict=False))

    def _segment(self, attempt: Attempt, first: int, last: int) -> TranscriptSegment:
        stamp = attempt.tokens[last] if last < len(attempt.tokens) else attempt.end
        frames = self._frames(attempt.tokens[first]), WINDOW_FRAMES if stamp == attempt.end else self._frames(stamp)
        start, end = (min(attempt.seek + each, self._length // HOP) / FRAMES_PER_SECOND for each in frames)
        words, seek, place = attempt.tokens[first + 1 : last], attempt.seek / FRAMES_PER_SECOND, self.passage.place
        return TranscriptSegment(
            number=0,
            start=place(start, start)[0],
            end=place(end, end)[1],
            text=self.vocabulary.decode(words),
            tokens=tuple(words),
            seek=round(place(seek, seek)[0] * FRAMES_PER_SECOND),
            temperature=attempt.temperature,
            avg_logprob=round(attempt.avg_logprob, 4),
            compression_ratio=round(self._compression(attempt), 3),
            no_speech_prob=round(attempt.no_speech or 0, 4),
        )

    def _timed(self, segment: TranscriptSegment, times: list[float], first: int) -> Iterator[TranscriptSegment]:
        """With its words' times, from the `times` at which the window's tokens end. Its timestamp is at `first`."""
        spaced = self.request.task == "translate" or self._code not in UNSPACED
        found = split_words(segment.tokens, self.vocabulary.decode, spaced)
        timed = tightened([Word(times[first + each.first], times[first + each.spoken], each.text) for each in found])
        words = self.passage.placed(timed)
        if not self.passage.spans:  # the segment's times stay Whisper's own
            yield replace(segment, words=tuple(words))
            return
        if 0 < (late := round(timed[-1].end * FRAMES_PER_SECOND) - self._seek) < FRAMES_PER_SECOND:
            self._seek += late  # its timestamp came early, and the next window must not begin within its last word
        pauses = [at for at in range(1, len(words)) if words[at].start - words[at - 1].end >= PAUSE_SECONDS]
        for low, high in pairwise([0, *pauses, len(words)]):
            yield replace(
                segment,
                start=words[low].start,
                end=words[high - 1].end,
                text="".join(word.text for word in words[low:high]),
                words=tuple(words[low:high]),
                tokens=segment.tokens[found[low].first : found[high - 1].end],
            )

    def _window(self) -> AudioWindow:
        """The recording is mirrored at its ends, and one that is shorter than a window is first filled with silence."""
        low, length = self._seek * HOP - REACH, max(self._length, WINDOW)
        before, after = max(0, -low), min(REACH, max(0, low + WINDOW_SAMPLES - length))
        samples = self._samples[low + before - self._length + len(self._samples) :][: WINDOW_SAMPLES - before]
        if self._length < WINDOW:
            samples = np.pad(samples, (0, min(REACH + 1, WINDOW - self._length)))
            after = after if self._length + REACH + 1 >= WINDOW else 0
        samples = np.pad(samples, (before, after), "reflect")
        frames = WINDOW_FRAMES if self.passage.spans else min(WINDOW_FRAMES, length // HOP - self._seek)
        return AudioWindow(samples, frames, -np.inf if self.passage.peak is None else self.passage.peak)

    def _doubt(self, attempt: Attempt) -> str | None:
        if self._compression(attempt) > MOST_COMPRESSION:
            return "repeats itself"
        return "is unlikely" if attempt.avg_logprob < LEAST_LOGPROB else None

    def _compression(self, attempt: Attempt) -> float:
        text = self._text(attempt).encode()
        return len(text) / len(zlib.compress(text))

    def _text(self, attempt: Attempt) -> str:
        return self.vocabulary.decode([token for token in attempt.tokens if token < attempt.end]).strip()

    def _frames(self, timestamp: int) -> int:
        return (timestamp - self.vocabulary.first_timestamp) * FRAMES_PER_TIMESTAMP

    def _position(self) -> float:
        if self._seek * HOP >= self._length and not self.passage.continued:
            return self.passage.position / SAMPLE_RATE
        return self.passage.place(self._seek / FRAMES_PER_SECOND, self._seek / FRAMES_PER_SECOND)[0]


def _adds_to(segments: list[TranscriptSegment], neighbours: str) -> bool:
    """Not if they are the few words that Whisper makes of a laugh, or mostly those of their neighbours."""
    text = "".join(segment.text for segment in segments).lower()
    shared = SequenceMatcher(None, text, neighbours.lower(), autojunk=False).find_longest_match().size
    return sum(len(segment.tokens) for segment in segments) >= FEWEST_RECOVERED and shared < len(text) / 2


def _unpunctuated(text: str) -> bool:
    return len(text.split()) >= FEWEST_UNPUNCTUATED and text.islower() and not set(text) & set(".,?!")


def _punctuates(text: str, bare: str) -> bool:
    """Not if its words are others, or fewer: after a prompt Whisper is likelier to pass over a sentence."""
    before, after = (re.findall(r"[\w']+", each.lower()) for each in (bare, text))
    kept = sum(block.size for block in SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks())
    return not _unpunctuated(text) and kept >= 0.85 * len(before)
