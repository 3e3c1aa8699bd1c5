"""`/v1/realtime`, as a speech service: a response reads its input aloud."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from zerostream.frontends.http.call import Call, Run
from zerostream.frontends.http.chat import NO_TOOLS, text_of
from zerostream.frontends.http.errors import HttpError, invalid
from zerostream.frontends.http.fields import Fields
from zerostream.frontends.http.sockets import Socket
from zerostream.frontends.http.speech import Sound, take_speed, take_voice, usage
from zerostream.frontends.http.wire import as_base64, new_id
from zerostream.workloads.speech.config import SAMPLE_RATE

FORMATS = {"audio/pcm": ("pcm", SAMPLE_RATE), "audio/pcmu": ("ulaw", 8000), "audio/pcma": ("alaw", 8000)}
DELIVERY = "Delivery instructions:"
"""Clients fill `instructions` with an order to read aloud. Only what follows this is about the voice."""


@dataclass(frozen=True)
class Output:
    """A session's settings, which a response may change for itself."""

    format: str = "audio/pcm"
    voice: str | None = "alloy"
    speed: float = 1
    instructions: str = ""
    own: dict[str, Any] = field(default_factory=dict)


@dataclass
class Reply:
    id: str = field(default_factory=lambda: new_id("resp_"))
    run: Run | None = None
    cancelled: bool = False


class Realtime(Socket):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.id, self.model, self.output = new_id("sess_"), self.query.get("model"), Output()
        self.replies: dict[str, Reply] = {}
        self.unread = ""
        """The user's messages since the last response that had no input of its own."""
        self._event_id: str | None = None
        call.api.voices.parameters(None, self.model)

    async def emit(self, kind: str, **content: Any) -> None:
        await self.send({"type": kind, "event_id": new_id("event_"), **content})

    async def report(self, error: HttpError) -> None:
        await self.emit("error", error={**error.to_json(), "event_id": self._event_id})
        self._event_id = None

    async def greet(self) -> None:
        await self.emit("session.created", session=self._session())

    async def handle(self, message: Fields) -> None:
        self._event_id = message.take("event_id", str)
        match message.require("type", str):
            case "session.update":
                self.output = self._changed(message.inner("session"))
                await self.emit("session.updated", session=self._session())
            case "conversation.item.create":
                await self._add(message)
            case "response.create":
                await self._create(message.inner("response"))
            case "response.cancel":
                self._cancel(message.take("response_id", str))
            case kind:
                refusal = f"This server only reads text aloud, and does not support {kind[:60]!r}."
                raise HttpError(400, "unsupported_event", refusal, "type")
        self._event_id = None

    def _session(self) -> dict[str, Any]:
        now = self.output
        output = {
            "format": {"type": now.format, "rate": FORMATS[now.format][1]},
            "voice": now.voice,
            "speed": now.speed,
        }
        about = {"id": self.id, "object": "realtime.session", "type": "realtime", "model": self.model}
        return {**about, "output_modalities": ["audio"], "instructions": now.instructions, "audio": {"output": output}}

    def _changed(self, fields: Fields) -> Output:
        fields.refuse({**NO_TOOLS, "output_modalities": (["audio"],)})
        now, output = self.output, fields.inner("audio").inner("output")
        format = output.inner("format")
        kind = format.choose("type", *dict.fromkeys([now.format, *FORMATS]))
        format.refuse({"rate": (FORMATS[kind][1],)})
        voice = take_voice(output, now.voice)
        self.call.api.voices.parameters(voice, self.model)
        instructions = fields.take("instructions", str, now.instructions)
        own = {**now.own, **self.call.own("speech", fields)}
        return Output(kind, voice, take_speed(output, now.speed), instructions, own)

    async def _add(self, message: Fields) -> None:
        item = {"id": new_id("item_"), **message.require("item", dict)}
        unread = f"{self.unread}\n{_said([Fields(item, 'item')])}"
        if len(unread) > self.call.settings.max_bytes:
            raise invalid("item", "Too much text is waiting to be read: create a response.")
        self.unread = unread
        await self.emit("conversation.item.added", item=item)
        await self.emit("conversation.item.done", item=item)

    async def _create(self, fields: Fields) -> None:
        self.admit()
        output, reply = self._changed(fields), Reply()
        about = {"id": reply.id, "object": "realtime.response", "metadata": fields.take("metadata", dict)}
        if "input" in fields.left:
            text = _said(fields.each("input"))
        else:
            text, self.unread = self.unread, ""
        self.replies[reply.id] = reply
        await self.emit("response.created", response={**about, "status": "in_progress", "output": []})
        self.spawn(self._respond(reply, about, text.strip(), output))

    def _cancel(self, name: str | None) -> None:
        if not (replies := [reply for reply in self.replies.values() if name in (None, reply.id)]):
            raise HttpError(400, "response_cancel_not_active", "There is no such response in progress.")
        for reply in replies:
            reply.cancelled = True
            if reply.run:
                reply.run.cancel()

    async def _respond(self, reply: Reply, about: dict[str, Any], text: str, output: Output) -> None:
        try:
            ending = await self._speak(reply, text, output)
        except ConnectionResetError:
            raise
        except Exception as error:
            details = {"type": "failed", "error": self.call.failed(error).to_json()}
            ending = {"status": "failed", "status_details": details, "output": []}
        del self.replies[reply.id]
        await self.emit("response.done", response={**about, **ending})

    async def _speak(self, reply: Reply, text: str, output: Output) -> dict[str, Any]:
        """Returns what `response.done` says of it."""
        sound = await Sound(*FORMATS[output.format], speed=output.speed).open()
        voice, manner = (
            self.call.api.voices.parameters(output.voice, self.model),
            output.instructions.partition(DELIVERY),
        )
        reply.run = run = await self.call.start("speech", {**output.own, **voice, "text": text, "instruct": manner[2]})
        if reply.cancelled:
            run.cancel()
        place = {"response_id": reply.id, "item_id": new_id("item_"), "output_index": 0, "content_index": 0}
        async for audio in sound.of(run):
            if audio and not reply.cancelled:
                await self.emit("response.output_audio.delta", **place, delta=as_base64(audio))
        await self.emit("response.output_audio.done", **place)
        if reply.cancelled:
            details = {"type": "cancelled", "reason": "client_cancelled"}
            return {"status": "cancelled", "status_details": details, "output": []}
        await self.emit("response.output_audio_transcript.done", **place, transcript=text)
        item = {"id": place["item_id"], "type": "message", "role": "assistant", "status": "completed"}
        content = [{"type": "output_audio", "transcript": text}]
        made = [{**item, "content": content}]
        return {"status": "completed", "output": made, "usage": usage(run), "receipt": run.receipt.to_json()}


def _said(items: list[Fields]) -> str:
    for item in items:
        item.refuse({"type": ("message",), "role": ("user",)})
    return "\n".join(map(text_of, items))


async def serve(call: Call) -> None:
    await Realtime(call).serve()
