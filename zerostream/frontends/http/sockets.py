"""A WebSocket of JSON messages, on which several streams run at once."""

from __future__ import annotations

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from starlette.datastructures import QueryParams

from zerostream.frontends.http.bodies import parse
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError, draining, overloaded, wrong_key

NORMAL, GOING_AWAY, REFUSED, TOO_BIG = 1000, 1001, 1008, 1009
KEY_SECONDS, MAX_STRANGERS = 10, 64
"""A socket whose key is to come in its first message has this long, and this many may be waiting for it."""


class Socket(ABC):
    """A subclass's constructor checks the URL, so what it raises is refused with a status, before the upgrade."""

    protocol: str | None = None
    """The subprotocol that it selects, if that is offered."""

    def __init__(self, call: Call) -> None:
        self.call, self.query = call, QueryParams(call.scope["query_string"])
        self.idle_seconds = call.settings.idle_seconds
        self.closing = False
        """No more messages are wanted: close once the streams have ended."""
        self._idle: asyncio.Timeout | None = None

    @abstractmethod
    async def handle(self, content: Any) -> None:
        """What this raises goes to `report`, and the socket stays open."""

    @abstractmethod
    async def report(self, error: HttpError) -> None: ...

    async def greet(self) -> None:  # noqa: B027
        """Say what the server says first."""

    async def serve(self) -> None:
        call, limit = self.call, self.call.settings.max_sockets
        if len(call.backend.sockets) >= limit:
            raise overloaded(f"The server has its limit of {limit:,} sockets.")
        if not call.admitted and len(call.backend.strangers) >= MAX_STRANGERS:
            raise wrong_key()
        (call.backend.sockets if call.admitted else call.backend.strangers).add(self)
        try:
            await call.receive()
            chosen = self.protocol if self.protocol in call.scope.get("subprotocols", ()) else None
            headers = [(b"x-request-id", call.id.encode())]
            await call.send({"type": "websocket.accept", "subprotocol": chosen, "headers": headers})
            await self.greet()
            code, reason = await self._listen()
            await call.send({"type": "websocket.close", "code": code, "reason": reason})
        finally:
            call.backend.sockets.discard(self)
            call.backend.strangers.discard(self)
            for task in call.tasks:
                task.cancel()

    async def send(self, message: dict[str, Any]) -> None:
        self._wait(self.idle_seconds)
        await self.call.send({"type": "websocket.send", "text": json.dumps(message)})

    def admit(self) -> None:
        """Before a stream begins."""
        if self.call.backend.draining:
            raise draining()
        if len(self.call.tasks) >= (limit := self.call.settings.max_socket_streams):
            raise overloaded(f"A socket may have {limit} streams at once.")

    def spawn(self, stream: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def alone() -> None:
            with suppress(ConnectionResetError):
                await stream

        def ended(task: asyncio.Task[None]) -> None:
            stream.close()  # in case it was cancelled before it began
            self.call.tasks.discard(task)
            self._wait(self.idle_seconds)

        self.call.tasks.add(task := asyncio.create_task(alone()))
        task.add_done_callback(ended)
        return task

    def _wait(self, seconds: float) -> None:
        if self._idle and not self._idle.expired():
            finished = self.closing and not self.call.tasks
            self._idle.reschedule(asyncio.get_running_loop().time() + (0 if finished else seconds))

    def _admit_by(self, first: bytes) -> bool:
        backend = self.call.backend
        with suppress(HttpError):
            if isinstance(message := parse(first), dict) and backend.key.is_among(message):
                self.call.admitted = True
                backend.strangers.discard(self)
                backend.sockets.add(self)
        return self.call.admitted

    async def _refuse(self) -> tuple[int, str]:
        await self.report(self.call.failed(wrong_key()))
        return REFUSED, "The API key is missing or wrong."

    async def _listen(self) -> tuple[int, str]:
        """Until the socket is to be closed, and then why."""
        call, limit = self.call, self.call.settings.max_bytes
        try:
            async with asyncio.timeout(self.idle_seconds if call.admitted else KEY_SECONDS) as self._idle:
                while (message := await call.receive())["type"] == "websocket.receive":
                    content = message.get("bytes") or (message.get("text") or "").encode()
                    if len(content) > limit:
                        return TOO_BIG, f"The message is too large: the limit is {limit / 1e6:g} MB."
                    if not (call.admitted or self._admit_by(content)):
                        return await self._refuse()
                    try:
                        await self.handle(parse(content))
                    except ConnectionResetError:
                        raise
                    except Exception as error:
                        await self.report(call.failed(error))
                    self._wait(self.idle_seconds)
        except TimeoutError:
            if not call.admitted:
                return await self._refuse()
            return (NORMAL, "") if self.closing else (GOING_AWAY, f"Nothing was sent for {self.idle_seconds:g} s.")
        finally:
            self._idle = None
        raise ConnectionResetError
