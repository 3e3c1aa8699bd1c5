"""The host's side of one reply: from its tokens to its text, and when it ends."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from optim import Sampling
from zerostream.core.events import Chunk, Ending
from zerostream.core.requests import Request
from zerostream.workloads.text.chat import Chat


@dataclass(frozen=True, kw_only=True)
class TextRequest(Request):
    prompt: tuple[int, ...]
    sampling: Sampling


@dataclass(frozen=True)
class TextChunk(Chunk):
    text: str


class Reply:
    """An engine calls `add` with each token until `over`, then sends `rest`, and ends with `ending`."""

    def __init__(self, request: TextRequest, chat: Chat, end_tokens: Collection[int]) -> None:
        self.request, self.chat, self.end_tokens = request, chat, end_tokens
        self.tokens: list[int] = []
        self.stop_reason: str | None = None
        self._decode, self._sent = chat.decoder(), 0

    @property
    def over(self) -> bool:
        return self.stop_reason is not None

    @property
    def text(self) -> str:
        return self.chat.decode(self.tokens)

    def add(self, token: int) -> TextChunk | None:
        """The token's chunk, unless it is an end token."""
        if token in self.end_tokens:
            self.stop_reason = "end_token"
            return None
        self.tokens.append(token)
        self._sent += len(piece := self._decode(token))
        if len(self.tokens) == self.request.max_steps:
            self.stop_reason = "max_tokens"
        return TextChunk(1, piece)

    def rest(self) -> list[TextChunk]:
        """What was held back, if the reply stopped inside a character."""
        return [TextChunk(0, text)] if (text := self.text[self._sent :]) else []

    def ending(self) -> Ending:
        return Ending(self.stop_reason or "cancelled", {"text": self.text})
