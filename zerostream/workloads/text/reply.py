"""The host's side of one reply: from its tokens to its text, and when it ends."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from hashlib import blake2b

from optim import Sampling
from zerostream.core.events import Chunk, Ending, Event, Step
from zerostream.core.requests import Request
from zerostream.workloads.text.calls import CallFormat, CallReader
from zerostream.workloads.text.chat import Chat
from zerostream.workloads.text.tools import ToolCall, join_calls

STEP = Step()


@dataclass(frozen=True, kw_only=True)
class TextRequest(Request):
    prompt: tuple[int, ...]
    sampling: Sampling
    stop: tuple[str, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    cache_salt: str = ""
    grammar: str | None = None
    """In Lark, as llguidance reads it."""
    call_format: CallFormat | None = None
    """How the reply may call `tools`, which are names."""
    tools: tuple[str, ...] = ()
    parallel_tool_calls: bool = True
    note: str | None = None
    """For the receipt."""


@dataclass(frozen=True)
class TextChunk(Chunk):
    text: str
    tool_calls: tuple[ToolCall, ...] = ()


class Reply:
    """An engine calls `events` with each token until `over`."""

    def __init__(self, request: TextRequest, chat: Chat, end_tokens: Collection[int]) -> None:
        self._reader: CallReader | None = None
        if request.call_format and not request.fixed_length:
            chat = chat.with_markers()
            self._reader = CallReader(request.call_format, request.tools, request.parallel_tool_calls, self._call_id)
        self.request, self.chat, self.end_tokens, self.cached_tokens = request, chat, end_tokens, 0
        self.tokens: list[int] = []
        self.stop_reason: str | None = None
        self.text = ""
        """What may be shown."""
        self._stop = () if request.fixed_length else request.stop
        self._decode, self._held, self._released = chat.decoder(), "", 0
        self._calls, self._rest = list[ToolCall](), TextChunk(0, "")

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
        chunk = self._chunk(1, self._release(self._decode(token)))
        if self._reader and self._reader.done:
            self.stop_reason = "tool_calls"
        elif self.over:
            self._rest = self._chunk(0, "", last=True)
        elif len(self.tokens) == self.request.max_steps:
            self._finish("max_tokens")
        return chunk

    def rest(self) -> list[TextChunk]:
        """What was held back, if the reply ended inside a character, or on what might have become a stop or a call."""
        return [self._rest] if self._rest.text or self._rest.tool_calls else []

    def ending(self) -> Ending:
        details = {"text": self.text, "prompt_tokens": len(self.request.prompt), "cached_tokens": self.cached_tokens}
        if self._reader:
            details["tool_calls"] = [call.to_json() for call in join_calls(self._calls)]
        called = self._calls and self.stop_reason == "end_token"
        return Ending("tool_calls" if called else self.stop_reason or "cancelled", details, self.request.note)

    def _finish(self, reason: str) -> None:
        self.stop_reason = reason
        rest = self.chat.decode(self.tokens)[self._released + len(self._held) :]
        self._rest = self._chunk(0, self._release(rest), last=True)

    def _chunk(self, steps: int, piece: str, last: bool = False) -> TextChunk:
        chunk = TextChunk(steps, *self._reader.add(piece, last)) if self._reader else TextChunk(steps, piece)
        self.text += chunk.text
        self._calls += chunk.tool_calls
        return chunk

    def _call_id(self, index: int) -> str:
        """The same if the request is made again, and new in each turn of a conversation."""
        return f"call_{blake2b(repr((self.request.seed, hash(self.request.prompt), index)).encode()).hexdigest()[:24]}"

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
        self._released += end
        return text[:end]
