"""A call's events, as the protocol's."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from zerostream.frontends.http.errors import HttpError
from zerostream.frontends.http.realtime.events import item_json
from zerostream.frontends.http.realtime.session import FORMATS
from zerostream.frontends.http.realtime.socket import EventSocket
from zerostream.frontends.http.sound import ReplyAudio
from zerostream.frontends.http.wire import as_base64
from zerostream.pipelines.conversation import messages as m

TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Teller(ExitStack):
    """Use it in a `with` block."""

    def __init__(self, socket: EventSocket) -> None:
        super().__init__()
        self.socket, self.emit, self.metrics = socket, socket.emit, socket.call.backend.metrics
        self.format = "audio/pcm"
        """The session's."""
        self.told: set[str] = set()
        """Items that were acknowledged before the call began."""
        self._response: dict[str, Any] = {}
        self._place: dict[str, Any] = {}
        self._format, self._previous = self.format, None
        self._sound: ReplyAudio | None = None

    async def tell(self, event: Any) -> None:
        emit, place = self.emit, self._place
        match event:
            case m.AnswerSound(chunk) if self._sound:
                await self._play(await self._sound.add([chunk]))
            case m.AnswerText(text):
                await emit(
                    f"response.output_{'audio_transcript' if self._sound else 'text'}.delta", **place, delta=text
                )
            case m.SpeechStarted(item_id, seconds):
                await emit("input_audio_buffer.speech_started", item_id=item_id, audio_start_ms=round(1e3 * seconds))
            case m.SpeechStopped(item_id, seconds):
                await emit("input_audio_buffer.speech_stopped", item_id=item_id, audio_end_ms=round(1e3 * seconds))
            case m.ItemAdded(item) if item.id in self.told:
                self.told.discard(item.id)
            case m.ItemAdded(item, previous, committed):
                if committed:
                    await emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
                await self.acknowledge(item, previous)
            case m.Words(item_id, text):
                await emit(f"{TRANSCRIPTION}.delta", item_id=item_id, content_index=0, delta=text)
            case m.Transcribed(item_id, text, seconds, None):
                usage = {"type": "duration", "seconds": round(seconds, 2)}
                await emit(f"{TRANSCRIPTION}.completed", item_id=item_id, content_index=0, transcript=text, usage=usage)
            case m.Transcribed(item_id, error=str(cause)):
                await emit(f"{TRANSCRIPTION}.failed", item_id=item_id, content_index=0, error=self._failure(cause))
            case m.Acknowledged(command, found):
                await self._confirm(command, found)
            case m.AnswerStarted(answer_id, about):
                metadata, self._format = about or (None, self.format)
                self._response = {"id": answer_id, "object": "realtime.response", "metadata": metadata}
                self._place = {"response_id": answer_id, "output_index": -1, "content_index": 0}
                await emit("response.created", response={**self._response, "status": "in_progress", "output": []})
            case m.OutputStarted(item, previous):
                await self._open(item, previous)
            case m.OutputDone(item):
                await self._finish(item)
            case m.AnswerDone():
                await emit("response.done", response={**self._response, **self._ending(event)})
            case m.Problem(code, message, tag):
                await self.socket.refuse(self.socket.call.failed(HttpError(400, code, message)), tag)
            case m.CallEnded(code, message):
                raise HttpError(400, code, message)

    async def acknowledge(self, item: m.Item, previous: str | None) -> None:
        for stage in ("added", "done"):
            await self.emit(f"conversation.item.{stage}", item=item_json(item), previous_item_id=previous)

    async def _confirm(self, command: m.Command, item: m.Item | None) -> None:
        match command:
            case m.Clear():
                await self.emit("input_audio_buffer.cleared")
            case m.Delete(item_id):
                await self.emit("conversation.item.deleted", item_id=item_id)
            case m.Retrieve() if item:
                await self.emit("conversation.item.retrieved", item=item_json(item))
            case m.Truncate(item_id, seconds):  # OpenAI refuses one that is too long, which would end Pipecat's call
                heard = {"audio_end_ms": round(1e3 * min(seconds, item.seconds or 0 if item else 0))}
                kept = {"transcript": item.text} if item else {}
                await self.emit("conversation.item.truncated", item_id=item_id, content_index=0, **heard, **kept)

    async def _open(self, item: m.Item, previous: Any) -> None:
        place, self._previous = self._place, previous
        place.update(item_id=item.id, output_index=place["output_index"] + 1)
        await self.emit("response.output_item.added", **place, item=item_json(item))
        await self.emit("conversation.item.added", item=item_json(item), previous_item_id=previous)
        if item.role == "assistant":
            if item.seconds is not None:
                self._sound = self.enter_context(ReplyAudio(self.socket.call, *FORMATS[self._format]))
            await self.emit("response.content_part.added", **place, part=_part(item))

    async def _finish(self, item: m.Item) -> None:
        emit, place = self.emit, self._place
        if item.role == "call":
            place = {**place, "call_id": item.call_id}
            await emit("response.function_call_arguments.delta", **place, delta=item.text)
            await emit("response.function_call_arguments.done", **place, name=item.name, arguments=item.text)
        else:
            if self._sound:
                if item.status == "completed":
                    await self._play(await self._sound.finish())
                await emit("response.output_audio.done", **place)
                await emit("response.output_audio_transcript.done", **place, transcript=item.text)
            else:
                await emit("response.output_text.done", **place, text=item.text)
            await emit("response.content_part.done", **place, part=_part(item))
        self._sound = None
        self.close()
        await emit("conversation.item.done", item=item_json(item), previous_item_id=self._previous)
        await emit("response.output_item.done", **self._place, item=item_json(item))

    async def _play(self, audio: bytes) -> None:
        if audio:
            await self.emit("response.output_audio.delta", **self._place, delta=as_base64(audio))

    def _ending(self, done: m.AnswerDone) -> dict[str, Any]:
        receipts, details = done.receipt.receipts, None
        if done.status != "completed":
            why = {"error": self._failure(done.reason)} if done.status == "failed" else {"reason": done.reason}
            details = {"type": done.status, **why}
        for name, receipt in receipts.items():
            self.metrics.steps(name).inc(receipt.steps)
        if done.receipt.answered_ms is not None:
            self.metrics.first_chunk_seconds("conversation").observe(done.receipt.answered_ms / 1e3)
        prompt = receipts["text"].details if "text" in receipts else {}
        read, (written, said) = (
            prompt.get("prompt_tokens", 0),
            (getattr(receipts.get(name), "steps", 0) for name in ("text", "speech")),
        )
        usage = {
            **{"input_tokens": read, "output_tokens": written + said, "total_tokens": read + written + said},
            "input_token_details": {"text_tokens": read, "cached_tokens": prompt.get("cached_tokens", 0)},
            "output_token_details": {"text_tokens": written, "audio_tokens": said},
        }
        made = {"output": [item_json(item) for item in done.items], "usage": usage, "receipt": done.receipt.to_json()}
        return {"status": done.status, "status_details": details, **made}

    def _failure(self, cause: str | None) -> dict[str, Any]:
        return self.socket.call.failed(HttpError(500, "run_failed", cause or "")).to_json()


def _part(item: m.Item) -> dict[str, str]:
    return {"type": "text", "text": item.text} if item.seconds is None else {"type": "audio", "transcript": item.text}
