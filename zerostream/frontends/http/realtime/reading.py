"""Responses that read their input aloud, side by side, as speech services' clients expect."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from zerostream.frontends.http.realtime.session import FORMATS, RealtimeSession
from zerostream.frontends.http.realtime.socket import EventSocket
from zerostream.frontends.http.sound import ReplyAudio
from zerostream.frontends.http.speech import usage
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import as_base64, new_id

DELIVERY = "Delivery instructions:"
"""Clients fill `instructions` with an order to read aloud. Only what follows this is about the voice."""


@dataclass
class OpenResponse:
    id: str = field(default_factory=lambda: new_id("resp_"))
    run: ServedStream | None = None
    cancelled: bool = False


class ReadingAloud:
    def __init__(self, socket: EventSocket) -> None:
        self.socket, self.call, self.replies = socket, socket.call, dict[str, OpenResponse]()

    async def create(self, text: str, session: RealtimeSession, metadata: Any) -> None:
        self.socket.admit()
        reply = OpenResponse()
        about = {"id": reply.id, "object": "realtime.response", "metadata": metadata}
        self.replies[reply.id] = reply
        await self.socket.emit("response.created", response={**about, "status": "in_progress", "output": []})
        self.socket.spawn(self._respond(reply, about, text.strip(), session))

    def cancel(self, name: str | None) -> bool:
        """False if there is no such response."""
        replies = [reply for reply in self.replies.values() if name in (None, reply.id)]
        for reply in replies:
            reply.cancelled = True
            if reply.run:
                reply.run.cancel()
        return bool(replies)

    async def _respond(self, reply: OpenResponse, about: dict[str, Any], text: str, session: RealtimeSession) -> None:
        output = session.settings.audio.output
        try:
            with ReplyAudio(self.call, *FORMATS[output.format.type], speed=output.speed) as sound:
                ending = await self._speak(reply, text, session, sound)
        except ConnectionResetError:
            raise
        except Exception as error:
            details = {"type": "failed", "error": self.call.failed(error).to_json()}
            ending = {"status": "failed", "status_details": details, "output": []}
        del self.replies[reply.id]
        await self.socket.emit("response.done", response={**about, **ending})

    async def _speak(
        self, reply: OpenResponse, text: str, session: RealtimeSession, sound: ReplyAudio
    ) -> dict[str, Any]:
        """Returns what `response.done` says of it."""
        voice, emit = self.call.backend.voices.parameters(session.voice, self.socket.model), self.socket.emit
        manner = session.settings.instructions.partition(DELIVERY)[2]
        reply.run = run = await sound.speak({**session.own, **voice, "text": text, "instruct": manner})
        if reply.cancelled:
            run.cancel()
        place = {"response_id": reply.id, "item_id": new_id("item_"), "output_index": 0, "content_index": 0}
        async for audio in sound.of(run):
            if audio and not reply.cancelled:
                await emit("response.output_audio.delta", **place, delta=as_base64(audio))
        await emit("response.output_audio.done", **place)
        if reply.cancelled:
            details = {"type": "cancelled", "reason": "client_cancelled"}
            return {"status": "cancelled", "status_details": details, "output": []}
        await emit("response.output_audio_transcript.done", **place, transcript=text)
        item = {"id": place["item_id"], "type": "message", "role": "assistant", "status": "completed"}
        content = [{"type": "output_audio", "transcript": text}]
        made = [{**item, "content": content}]
        return {"status": "completed", "output": made, "usage": usage(run), "receipt": run.receipt.to_json()}
