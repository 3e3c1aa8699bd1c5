"""`/v1/realtime`, as a speech service: a response reads its input aloud."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from zerostream.frontends.http.bodies import Body, Bounded, Content, only, text_of
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError, invalid, unsupported
from zerostream.frontends.http.sockets import Socket
from zerostream.frontends.http.sound import Sound
from zerostream.frontends.http.speech import Speed, VoiceName, usage
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import as_base64, new_id
from zerostream.workloads.speech.config import SAMPLE_RATE

FORMATS = {"audio/pcm": ("pcm", SAMPLE_RATE), "audio/pcmu": ("ulaw", 8000), "audio/pcma": ("alaw", 8000)}
DELIVERY = "Delivery instructions:"
"""Clients fill `instructions` with an order to read aloud. Only what follows this is about the voice."""


class AudioFormat(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] | None = None
    rate: Any = None


class AudioOutput(Body):
    format: AudioFormat = AudioFormat()
    voice: VoiceName = None
    speed: Speed = None


class AudioSettings(Body):
    output: AudioOutput = AudioOutput()


class SessionSettings(Body):
    tools: Annotated[Any, only([])] = None
    tool_choice: Annotated[Any, only("none", "auto")] = None
    output_modalities: Annotated[Any, only(["audio"])] = None
    audio: AudioSettings = AudioSettings()
    instructions: str | None = None


class Item(Body):
    type: Annotated[Any, only("message")] = None
    role: Annotated[Any, only("user")] = None
    content: Content


class ResponseSettings(SessionSettings):
    metadata: dict[str, Any] | None = None
    input: Annotated[list[Item], Bounded] | None = None


class Identified(Body):
    event_id: str | None = None


class ClientEvent(Identified):
    type: str
    session: SessionSettings = SessionSettings()
    item: dict[str, Any] | None = None
    response: ResponseSettings = ResponseSettings()
    response_id: str | None = None


@dataclass(frozen=True)
class Output:
    """A session's settings, which a response may change for itself."""

    format: str = "audio/pcm"
    voice: str | None = "alloy"
    speed: float = 1
    instructions: str = ""
    own: dict[str, Any] = field(default_factory=dict)


@dataclass
class OpenResponse:
    id: str = field(default_factory=lambda: new_id("resp_"))
    run: ServedStream | None = None
    cancelled: bool = False


class Realtime(Socket):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.id, self.model, self.output = new_id("sess_"), self.query.get("model"), Output()
        self.replies: dict[str, OpenResponse] = {}
        self.unread = ""
        """The user's messages since the last response that had no input of its own."""
        self._event_id: str | None = None
        call.backend.voices.parameters(None, self.model)

    async def emit(self, kind: str, **content: Any) -> None:
        await self.send({"type": kind, "event_id": new_id("event_"), **content})

    async def report(self, error: HttpError) -> None:
        await self.emit("error", error={**error.to_json(), "event_id": self._event_id})
        self._event_id = None

    async def greet(self) -> None:
        await self.emit("session.created", session=self._session())

    async def handle(self, content: Any) -> None:
        self._event_id = Identified.of(content).event_id
        match (message := ClientEvent.of(content)).type:
            case "session.update":
                self.output = self._changed(message.session, "session")
                await self.emit("session.updated", session=self._session())
            case "conversation.item.create":
                await self._add(message.item)
            case "response.create":
                await self._create(message.response)
            case "response.cancel":
                self._cancel(message.response_id)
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

    def _changed(self, settings: SessionSettings, where: str) -> Output:
        now, output, backend = self.output, settings.audio.output, self.call.backend
        kind, voice = output.format.type or now.format, output.voice.id if output.voice else now.voice
        if output.format.rate not in (None, FORMATS[kind][1]):
            raise unsupported(f"{where}.audio.output.format.rate")
        backend.voices.parameters(voice, self.model)
        instructions = now.instructions if settings.instructions is None else settings.instructions
        own = settings.own(backend.workload("speech").parameters, where, alone=False)
        return Output(kind, voice, output.speed or now.speed, instructions, {**now.own, **own})

    async def _add(self, item: dict[str, Any] | None) -> None:
        if item is None:
            raise HttpError(400, "missing_parameter", "item is required.", "item")
        item = {"id": new_id("item_"), **item}
        unread = f"{self.unread}\n{text_of(Item.of(item, 'item').content)}"
        if len(unread) > self.call.settings.max_bytes:
            raise invalid("item", "Too much text is waiting to be read: create a response.")
        self.unread = unread
        await self.emit("conversation.item.added", item=item)
        await self.emit("conversation.item.done", item=item)

    async def _create(self, settings: ResponseSettings) -> None:
        self.admit()
        output, reply = self._changed(settings, "response"), OpenResponse()
        about = {"id": reply.id, "object": "realtime.response", "metadata": settings.metadata}
        if settings.input is not None:
            text = "\n".join(text_of(item.content) for item in settings.input)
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

    async def _respond(self, reply: OpenResponse, about: dict[str, Any], text: str, output: Output) -> None:
        try:
            with Sound(self.call, *FORMATS[output.format], speed=output.speed) as sound:
                ending = await self._speak(reply, text, output, sound)
        except ConnectionResetError:
            raise
        except Exception as error:
            details = {"type": "failed", "error": self.call.failed(error).to_json()}
            ending = {"status": "failed", "status_details": details, "output": []}
        del self.replies[reply.id]
        await self.emit("response.done", response={**about, **ending})

    async def _speak(self, reply: OpenResponse, text: str, output: Output, sound: Sound) -> dict[str, Any]:
        """Returns what `response.done` says of it."""
        voice, manner = (
            self.call.backend.voices.parameters(output.voice, self.model),
            output.instructions.partition(DELIVERY),
        )
        reply.run = run = await sound.speak({**output.own, **voice, "text": text, "instruct": manner[2]})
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


async def serve(call: Call) -> None:
    await Realtime(call).serve()
