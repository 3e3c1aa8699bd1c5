"""The host's side of one reply: from its tokens to its text, and when it ends."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from optim import Sampling
from zerostream.core.events import Chunk, Ending, Event, Step
from zerostream.core.requests import Request
from zerostream.workloads.text.chat import Chat

STEP = Step()


@dataclass(frozen=True, kw_only=True)
class TextRequest(Request):
    prompt: tuple[int, ...]
    sampling: Sampling
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class TextChunk(Chunk):
    text: str


class Reply:
    """An engine calls `events` with each token until `over`."""

    def __init__(self, request: TextRequest, chat: Chat, end_tokens: Collection[int]) -> None:
        self.request, self.chat, self.end_tokens = request, chat, end_tokens
        self.tokens: list[int] = []
        self.stop_reason: str | None = None
        self.text = ""
        """What may be shown."""
        self._stop = () if request.fixed_length else request.stop
        self._decode, self._held, self._rest = chat.decoder(), "", ""

    @property
    def over(self) -> bool:
        return self.stop_reason is not None

    def events(self, token: int) -> list[Event]:
        """All that follows from a token, the ending included."""
        events: list[Event] = [STEP, chunk] if (chunk := self.add(token)) else []
        return [*events, *self.rest(), self.ending()] if self.over else events

    def add(self, token: int) -> TextChunk | None:
        """The token's chunk, unless it is an end token."""
        if token in self.end_tokens:
            self._finish("end_token")
            return None
        self.tokens.append(token)
        piece = self._release(self._decode(token))
        if len(self.tokens) == self.request.max_steps and not self.over:
            self._finish("max_tokens")
        return TextChunk(1, piece)

    def rest(self) -> list[TextChunk]:
        """What was held back, if the reply ended inside a character or on what might have become a stop string."""
        return [TextChunk(0, self._rest)] if self._rest else []

    def ending(self) -> Ending:
        return Ending(self.stop_reason or "cancelled", {"text": self.text, "prompt_tokens": len(self.request.prompt)})

    def _finish(self, reason: str) -> None:
        self.stop_reason = reason
        self._rest = self._release(self.chat.decode(self.tokens)[len(self.text) + len(self._held) :])

    def _release(self, piece: str) -> str:
        """Of the text so far, the new part that cannot belong to a stop string."""
        text = self._held + piece
        end = len(text)
        # The one that is complete first wins, so that the result does not depend on where tokens begin.
        if found := [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stop_reason, end = "stop_string", min(found)[1]
        elif self._stop and not self.over:
            end = next(start for start in range(end + 1) if any(stop.startswith(text[start:]) for stop in self._stop))
        self._held = text[end:]
        self.text += text[:end]
        return text[:end]
