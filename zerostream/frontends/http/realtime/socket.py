"""A socket whose messages are the protocol's events."""

from __future__ import annotations

from typing import Any

from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError
from zerostream.frontends.http.sockets import Socket
from zerostream.frontends.http.wire import new_id


class EventSocket(Socket):
    protocol = "realtime"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.model = self.query.get("model")
        self.event_id: str | None = None
        """Of the client's event in hand."""

    async def emit(self, kind: str, **content: Any) -> None:
        await self.send({"type": kind, "event_id": new_id("event_"), **content})

    async def report(self, error: HttpError) -> None:
        event_id, self.event_id = self.event_id, None
        await self.refuse(error, event_id)

    async def refuse(self, error: HttpError, event_id: str | None = None) -> None:
        await self.emit("error", error={**error.to_json(), "event_id": event_id})
