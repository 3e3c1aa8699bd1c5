"""The host's side of one speech request: what is said next, and when to stop. It does nothing on the device."""

from __future__ import annotations

from typing import Any

from zerostream.core.events import Ending, Status
from zerostream.core.parameters import END
from zerostream.workloads.speech.incoming import IncomingText
from zerostream.workloads.speech.prompt import Encoder, Prompt
from zerostream.workloads.speech.request import CAPACITY, MAX_ANCHOR_FRAMES, Segment, SpeechRequest, runaway_cap

MIN_FRAMES = 2
"""The end token cannot be drawn before this many frames."""


class TextFeed:
    """Until it is `over`, and whenever it is not `waiting`, an engine takes one of two steps.

    If the script is not `speaking`, it calls `begin` and draws a frame from that prompt. Otherwise it feeds the talker
    the last frame with `text_id`, and draws the next. Then it calls `advance` or, for an end token, `end_segment`.
    """

    def __init__(self, request: SpeechRequest, encode: Encoder | None = None) -> None:
        self.request, self.segments = request, list(request.segments)
        self._incoming = IncomingText(encode) if encode and request.open_text else None
        self.segment = self.spoken = self.made = 0
        """The latest segment's number, from 1; its frames; and all frames."""
        self.speaking = False
        self.capped: list[int] = []
        """The segments that reached their cap with no end token."""
        self.segment_frames: list[int] = []
        self._status: str | None = None
        self._transcript, self._reference_frames = request.transcript, request.voice.frames if request.voice else 0
        self._room, self._queue = 0, tuple[int, ...]()

    def send(self, piece: object) -> None:
        """More of a text that is streamed in, or `END`."""
        incoming, request = self._incoming, self.request
        assert incoming is not None
        incoming.end() if piece is END else incoming.add(piece)
        around = len(request.direction.prompt((), request.transcript, request.voice.frames if request.voice else 0))
        for text in incoming.segments[len(self.segments) :]:
            tokens = tuple(incoming.encode(text))
            cap = runaway_cap(len(tokens), around + len(tokens), request.segment_frames)
            followed = len(incoming.segments) > 1 or not incoming.ended
            anchor = request.direction.speaker is None and followed and not self.segments
            self.segments.append(Segment(text, tokens, min(cap, MAX_ANCHOR_FRAMES) if anchor else cap))
        if self.speaking:
            self._queue = self._prompt(self.segment).queue

    @property
    def complete(self) -> bool:
        """All the text is in."""
        return self._incoming is None or self._incoming.ended

    @property
    def over(self) -> bool:
        said = not self.speaking and self.complete and self.segment == len(self.segments)
        return said or self.made == self.request.max_steps

    @property
    def waiting(self) -> bool:
        """For text. Padding in its place would be something that the model never saw in training."""
        if self.complete or self.over or self.segment + (not self.speaking) <= len(self.segments):
            return False
        if self.speaking:
            return self.spoken >= len(self._queue)  # whose last id is an end of text that has not come
        tokens = self._tokens(self.segment + 1)
        return not tokens or len(self._transcript) + len(tokens) <= self._reference_frames

    def begin(self) -> Prompt:
        self.segment, self.spoken, self.speaking = self.segment + 1, 0, True
        self.segment_frames.append(0)
        prompt = self._prompt(self.segment)
        self._room, self._queue = CAPACITY - len(prompt) - 1, prompt.queue
        return prompt

    @property
    def seed(self) -> int:
        return self.request.seed + self.segment - 1

    @property
    def words(self) -> str:
        """The text of the latest segment, once it is all in."""
        return self.segments[self.segment - 1].text if 0 < self.segment <= len(self.segments) else ""

    @property
    def text_id(self) -> int | None:
        """The text to add to the last frame as it is fed. None is the padding that follows the text."""
        return self._queue[self.spoken - 1] if 0 < self.spoken <= len(self._queue) else None

    @property
    def may_end(self) -> bool:
        """Whether the next draw may be the end token: not before the talker has had all of the segment's text."""
        return not self.request.fixed_length and self.spoken >= max(MIN_FRAMES, len(self._queue))

    @property
    def anchoring(self) -> bool:
        """This segment's frames are the reference of the later ones.

        A designed voice has no speaker row, so each prompt would invent a new one. Its later segments are therefore
        spoken as continuations of its first, whose text and frames take the place of a cloned voice's reference.
        """
        return self.segment == 1 and self.request.direction.speaker is None and not self._reference_frames

    @property
    def cap(self) -> int:
        """The most frames that the latest segment can have."""
        last = self.request.fixed_length and self.complete and self.segment == len(self.segments)
        return (
            self._room
            if last or self.segment > len(self.segments)
            else min(self._room, self.segments[self.segment - 1].cap)
        )

    @property
    def cut(self) -> bool:
        """The request's frame limit has fallen before the text was finished."""
        return self.made == self.request.max_steps and not (
            self.complete and self.made >= sum(segment.cap for segment in self.segments)
        )

    @property
    def labels(self) -> dict[str, Any]:
        """The fields of a chunk that ends at the latest frame."""
        return {"status": self._status, "cut": self.cut, "segment": self.segment, "words": self.words}

    def announce(self) -> Status | None:
        """At the first frame of each of several segments, a line that stands for that frame's `Step` too."""
        if self.spoken != 1 or self.request.open_text or (count := len(self.segments)) == 1:
            return None
        self._status = f"Speaking segment {self.segment} of {count}…"
        return None if self.request.fixed_length else Status(self._status, (self.segment - 1) / count)

    def advance(self) -> None:
        self.spoken, self.made = self.spoken + 1, self.made + 1
        self.segment_frames[-1] = self.spoken
        if self.spoken == self.cap:
            if not self.request.fixed_length:
                self.capped.append(self.segment)
            self.end_segment()

    def end_segment(self) -> None:
        self.speaking = False
        if self.anchoring:
            self._transcript, self._reference_frames = self._tokens(1), self.spoken

    def ending(self) -> Ending:
        count, reason, notes = max(len(self.segments), self.segment), "end_token", []
        if self.capped:
            reason, which = "runaway_cap", ", ".join(map(str, self.capped))
            notes.append(
                f"No end token came in segment {which} of {count}, so speech there stopped at the cap for its text."
                if count > 1
                else f"No end token came, so speech stopped at the cap for this text: {self.made} frames."
            )
        if self.request.fixed_length:
            reason = "max_frames"
        elif self.cut:
            reason = "max_frames"
            where = f", in segment {self.segment} of {count}" if count > 1 else ""
            notes.append(f"Speech stopped at the limit of {self.made} frames{where}.")
        details = {"segments": count} | ({"segment_frames": list(self.segment_frames)} if count > 1 else {})
        return Ending(reason, details, " ".join(notes) or None)

    def _tokens(self, number: int) -> tuple[int, ...]:
        if number <= len(self.segments) or self._incoming is None:
            return self.segments[number - 1].tokens
        return tuple(self._incoming.tokens)

    def _prompt(self, number: int) -> Prompt:
        return self.request.direction.prompt(self._tokens(number), self._transcript, self._reference_frames)
