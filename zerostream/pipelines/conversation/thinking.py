"""Where an answer's words come from: our chat model, or an OpenAI-style server that the operator has named."""

from __future__ import annotations

import asyncio
import json
import logging
import os
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import httpx
import torch

from zerostream.core.errors import RequestError, RunError
from zerostream.core.events import Delivery, Ending
from zerostream.core.pipeline import Scope
from zerostream.core.receipt import Receipt
from zerostream.core.state import Priority
from zerostream.pipelines.conversation.history import History, as_messages, without_oldest
from zerostream.pipelines.conversation.messages import Item, new_id
from zerostream.pipelines.conversation.settings import CallSettings
from zerostream.workloads.text.reply import TextChunk
from zerostream.workloads.text.tools import ToolCall

log = logging.getLogger(__name__)

Thoughts = AsyncGenerator[Any, None]
"""`TextChunk`s, and then a `Receipt` or an `Ending`."""
ROOM = 128
"""Tokens. With less than this left for the answer, the history is too long."""
ROUTE = "/chat/completions"
REMOTE_CHARACTERS = 24_000
"""Of history, for a server whose context is not known."""


class LocalChat:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    async def answer(
        self, history: History, items: Sequence[Item], settings: CallSettings, seed: int, due: float
    ) -> Thoughts:
        request, kept = await asyncio.to_thread(self._fitted, items, settings, seed)
        history.keep(kept, items)
        with self.scope.start("text", request, settings.options, Priority.PROMISED, due) as child:
            async for event in child:
                if isinstance(event, Delivery | Receipt):
                    yield event.chunk if isinstance(event, Delivery) else event

    def _fitted(self, items: Sequence[Item], settings: CallSettings, seed: int) -> tuple[Any, Sequence[Item]]:
        while True:
            fewer, messages = without_oldest(items), as_messages(settings.system, items)
            try:
                request: Any = self.scope.workloads["text"].request(messages=messages, seed=seed, **settings.chat)
                if fewer is None or (request.max_steps >= min(ROOM, settings.given.max_tokens) and not request.note):
                    # Only the batched path has the prefix cache, which is worth having on a CPU too.
                    return replace(request, shared=settings.shared or not torch.cuda.is_available()), items
            except RequestError:
                if fewer is None:
                    raise
            items = fewer


@dataclass(frozen=True)
class ChatServer:
    url: str
    """Its base, which usually ends in /v1."""
    model: str | None = None
    key: str | None = field(default=None, repr=False)
    silent_seconds: float = 15
    """How long it may go without sending a word."""

    def __post_init__(self) -> None:
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise RequestError("The chat URL must be like http://127.0.0.1:8000/v1.")

    @classmethod
    def of(cls, url: str | None = None, model: str | None = None) -> ChatServer | None:
        """What is not given comes from `$ZEROSTREAM_CHAT_URL`, `…_MODEL` and `…_KEY`."""
        usual, usual_model, key = (os.environ.get(f"ZEROSTREAM_CHAT_{name}") for name in ("URL", "MODEL", "KEY"))
        if model and not (url or usual):
            raise RequestError("A chat model's name needs the chat URL of its server.")
        return cls(address, model or usual_model or None, key) if (address := url or usual) else None

    async def answer(
        self, history: History, items: Sequence[Item], settings: CallSettings, seed: int, due: float
    ) -> Thoughts:
        kept = items
        while sum(len(item.text) for item in kept) > REMOTE_CHARACTERS and (fewer := without_oldest(kept)):
            kept = fewer
        history.keep(kept, items)
        given, loop = settings.given, asyncio.get_running_loop()
        body: dict[str, Any] = {"model": self.model, "messages": as_messages(settings.system, kept), "stream": True}
        body |= {"max_tokens": given.max_tokens, "temperature": given.temperature}
        body |= {"tools": given.tools, "tool_choice": given.tool_choice} if given.tools else {}
        content = json.dumps({name: value for name, value in body.items() if value is not None})
        headers = {"content-type": "application/json", **({"authorization": f"Bearer {self.key}"} if self.key else {})}
        client, url = await asyncio.to_thread(_client, loop), f"{self.url.rstrip('/').removesuffix(ROUTE)}{ROUTE}"
        try:
            async with (
                asyncio.timeout(self.silent_seconds) as silence,
                client.stream("POST", url, content=content, headers=headers) as response,
            ):
                if response.status_code != 200:
                    raise RunError(f"The chat server answered with status {response.status_code}.")
                calls, left = dict[int, ToolCall](), 4 * given.max_tokens
                async for line in response.aiter_lines():
                    chunk, finish = _read(line, calls)
                    if chunk.text or chunk.tool_calls:
                        silence.reschedule(loop.time() + self.silent_seconds)
                        left -= 1
                        yield chunk
                    if finish or not left:
                        yield Ending("max_tokens" if finish in ("length", None) else "end_token")
                        return
            raise RunError("The chat server's reply broke off.")
        except TimeoutError:
            raise RunError(f"The chat server sent no words for {self.silent_seconds:g} s.") from None
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            log.warning("The chat server failed: %r", error)  # which may name it, and so is not for the caller
            raise RunError("The chat server could not be reached, or its reply was not a chat stream.") from None


def _read(line: str, calls: dict[int, ToolCall]) -> tuple[TextChunk, str | None]:
    """One line of server-sent events. Only the first piece of a call has its id and its name."""
    if not line.startswith("data:") or line[5:].strip() == "[DONE]":
        return TextChunk(0, ""), "stop" if line.startswith("data:") else None
    choice: Any = next(iter(json.loads(line[5:])["choices"]), {})
    delta, pieces = choice.get("delta") or {}, []
    for each in delta.get("tool_calls") or ():
        index, function = each.get("index", len(calls)), each.get("function") or {}
        call = calls.setdefault(index, ToolCall(index, each.get("id") or new_id("call"), function.get("name", ""), ""))
        pieces.append(replace(call, arguments=str(function.get("arguments") or "")))
    return TextChunk(1, str(delta.get("content") or ""), tuple(pieces)), choice.get("finish_reason")


@cache
def _client(loop: asyncio.AbstractEventLoop) -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))
