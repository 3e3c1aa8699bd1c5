"""Taking turns: when the caller has begun to speak, has paused, and has finished.

Every decision follows from positions in the audio, so a recording gives the same turns however fast it is sent.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

import numpy as np

from zerostream.core.pipeline import Scope
from zerostream.media.live_audio import LiveDecoder
from zerostream.media.recordings import Samples
from zerostream.pipelines.conversation.detection import batch_of
from zerostream.pipelines.conversation.messages import Hear, SpeechStarted, SpeechStopped, Words, new_id
from zerostream.pipelines.conversation.settings import EAGERNESS, CallSettings
from zerostream.pipelines.conversation.transcriber import Transcriber, TurnWords
from zerostream.workloads.transcription import smart_turn
from zerostream.workloads.transcription.voice_activity import (
    FRAME,
    FRAME_SECONDS,
    SAMPLE_RATE,
    Endpointer,
    VoiceDetector,
)

PAUSE_SECONDS = 0.096
"""After this much quiet, work on the answer begins."""
SEMANTIC_SECONDS = 0.192
"""`semantic_vad` ends a turn that sounds finished after this much."""
CERTAIN_SECONDS = 0.48
"""So much speech is a turn at once. Less, which may be a cough, is one if Whisper finds a word in it."""
MAX_TURN_SECONDS = 60
MUTED_SECONDS = 1.5
"""If no audio comes for this long, the turn in hand has ended."""
GUESS_SECONDS = 1.0
"""How often a turn that goes on is transcribed, where its words are wanted at once."""


@dataclass(eq=False)
class Turn:
    start: int
    """In samples, with the prefix."""
    id: str = field(default_factory=new_id)
    end: int | None = None
    """Of its speech, during a pause."""
    voiced: float = 0.0
    announced: bool = False
    words: asyncio.Task[TurnWords] | None = None
    finished: asyncio.Task[float] | None = None
    """These two are begun at each pause, and dropped if the caller goes on."""
    silent_at: float = 0.0
    ended_at: float = 0.0
    """By `time.perf_counter`: its last sound, and the decision that it was over."""
    ended_by: str = "manual"
    seconds: float = 0.0
    shown: list[str] = field(default_factory=list)
    guess: list[str] = field(default_factory=list)
    guessing: asyncio.Task[None] | None = None
    guessed: int = 0

    def drop_work(self) -> None:
        for task in filter(None, (self.words, self.finished, self.guessing)):
            task.cancel()
        self.end = self.words = self.finished = self.guessing = None


class Partner(Protocol):
    """Whoever the turns are for."""

    @property
    def settings(self) -> CallSettings: ...

    @property
    def playing(self) -> bool: ...

    def speech_started(self) -> None: ...

    def paused(self, turn: Turn) -> None: ...

    def went_on(self) -> None: ...

    async def turn_ended(self, turn: Turn) -> None: ...


class Listener:
    def __init__(self, scope: Scope, partner: Partner) -> None:
        self.scope, self.partner, self.transcribe = scope, partner, Transcriber(scope)
        self.turn: Turn | None = None
        self.received = 0
        """Samples, as are all positions here."""
        self._heard_at, self._committed, self._taken = 0.0, 0, 0
        self._sound, self._first = deque[Samples](), 0
        self._decoder: LiveDecoder | None = None
        self._detector, self._endpointer = VoiceDetector(), _endpointer(partner.settings.given.threshold)

    async def hear(self, message: Hear) -> None:
        if not self._decoder or (self._decoder.format, self._decoder.given) != (message.format, message.rate):
            self._decoder = LiveDecoder(message.format, message.rate, SAMPLE_RATE)
        given, self._heard_at = self.partner.settings.given, time.perf_counter()
        self._sound.append(samples := self._decoder.add(message.audio))
        self.received += len(samples)
        if self._endpointer.threshold != given.threshold and not self.turn:
            position, self._endpointer = self._endpointer.position, _endpointer(given.threshold)
            self._endpointer.position = position
        found = await batch_of(asyncio.get_running_loop()).feed(self._detector, samples)
        for index in range(len(found)):
            for utterance in self._endpointer.feed(found[index : index + 1]):
                await (self._begin(utterance.start) if utterance.end is None else self._pause(utterance.end))
            if self.turn:
                self.turn.voiced += FRAME_SECONDS * (found[index] >= given.threshold)
                await self._judge(self.turn)
        kept = self.turn.start if self.turn else self._endpointer.position - self._prefix - 8 * FRAME
        while self._sound and self._first + len(self._sound[0]) <= kept:
            self._first += len(self._sound.popleft())
        self._heard_at = time.perf_counter()

    async def commit(self) -> bool:
        """False if there is nothing to commit."""
        if some := bool(self.turn) or self.received - self._committed >= SAMPLE_RATE // 10:
            await self._end(self.turn or Turn(self.received), "manual")
        return some

    def clear(self) -> None:
        if self.turn:
            self.turn.drop_work()
            self.partner.went_on()
        self._endpointer.end()
        self.turn, self._committed, self._taken = None, self.received, self.received

    async def notice_silence(self) -> None:
        """For a microphone that was muted in mid-sentence."""
        if self.turn and self._detects and time.perf_counter() - self._heard_at > MUTED_SECONDS:
            await self._end(self.turn, self.partner.settings.given.turn_detection)

    @property
    def _detects(self) -> bool:
        return self.partner.settings.given.turn_detection != "manual"

    @property
    def _prefix(self) -> int:
        return int(self.partner.settings.given.prefix_ms) * SAMPLE_RATE // 1000

    async def _begin(self, start: int) -> None:
        if self.turn:
            self.turn.drop_work()
            self.partner.went_on()
        else:
            self.turn = Turn(max(start - self._prefix, self._taken, self._first), voiced=FRAME_SECONDS, guessed=start)

    async def _pause(self, end: int, until: int | None = None) -> None:
        if (turn := self.turn) is None:
            return
        turn.drop_work()
        settings, samples = self.partner.settings, self._samples(turn, until or self._endpointer.position)
        turn.end, turn.silent_at = end, self._heard_at - max(0, self.received - end) / SAMPLE_RATE
        turn.words = self.scope.spawn(self.transcribe(samples, settings))
        if settings.smart_turn and until is None:
            turn.finished = self.scope.spawn(asyncio.to_thread(smart_turn.finished, settings.smart_turn, samples))
        if (
            self._detects
            and not turn.announced
            and (await turn.words).says_something(turn.voiced, self.partner.playing)
        ):
            self._announce(turn)
        if turn.announced:
            self.partner.paused(turn)

    async def _judge(self, turn: Turn) -> None:
        given, position = self.partner.settings.given, self._endpointer.position
        if position - turn.start >= MAX_TURN_SECONDS * SAMPLE_RATE:
            await self._end(turn, "length", position)
        elif turn.end is None:
            if self._detects and not turn.announced and turn.voiced >= CERTAIN_SECONDS:
                self._announce(turn)
            due = position - turn.guessed >= GUESS_SECONDS * SAMPLE_RATE and (not turn.guessing or turn.guessing.done())
            if given.transcribes_only and due:
                turn.guessed, turn.guessing = position, self.scope.spawn(self._guess(turn, position))
        elif self._detects and self._endpointer.start is None:
            quiet, wait = (position - turn.end + FRAME / 2) / SAMPLE_RATE, given.silence_ms / 1e3
            if turn.finished and turn.announced:
                done = quiet >= SEMANTIC_SECONDS and await turn.finished > 0.5
                wait = 0 if done else EAGERNESS[given.eagerness]
            if quiet >= wait:
                await self._end(turn, given.turn_detection, position)

    def _announce(self, turn: Turn) -> None:
        turn.announced = True
        self.scope.put(SpeechStarted(turn.id, turn.start / SAMPLE_RATE))
        self.partner.speech_started()

    async def _end(self, turn: Turn, cause: str, until: int | None = None) -> None:
        until = until or self.received
        self._endpointer.end()
        if turn is self.turn and turn.end is None:
            await self._pause(until, until)
        self.turn, self._taken = None, turn.end or until
        if cause == "manual" or turn.announced or not self._detects:
            turn.ended_by, turn.ended_at, turn.seconds = cause, time.perf_counter(), (until - turn.start) / SAMPLE_RATE
            self._committed = until
            if turn.announced:
                self.scope.put(SpeechStopped(turn.id, until / SAMPLE_RATE))
            await self.partner.turn_ended(turn)

    async def _guess(self, turn: Turn, position: int) -> None:
        """A word is shown once two guesses in a row agree on it, and on all before it."""
        words = (await self.transcribe(self._samples(turn, position), self.partner.settings, False)).text.split()
        agreed = len(list(takewhile(bool, map(_alike, words[:-1], turn.guess))))
        turn.guess = words
        self.show(turn, words[:agreed])

    def show(self, turn: Turn, words: list[str]) -> None:
        """Words that have been shown are never taken back."""
        if new := words[len(turn.shown) :]:
            self.scope.put(Words(turn.id, " " * bool(turn.shown) + " ".join(new)))
            turn.shown += new

    def _samples(self, turn: Turn, until: int) -> Samples:
        return np.concatenate(self._sound)[turn.start - self._first : until - self._first]


def _endpointer(threshold: float) -> Endpointer:
    return Endpointer(threshold, PAUSE_SECONDS, speech_seconds=2 * FRAME_SECONDS)


def _alike(one: str, other: str) -> bool:
    return re.sub(r"\W", "", one.lower()) == re.sub(r"\W", "", other.lower())
