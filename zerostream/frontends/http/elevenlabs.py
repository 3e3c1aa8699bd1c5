"""ElevenLabs' multi-stream socket, for text that comes in pieces, and its route for a whole text.

A context is a run of utterances. Each is one stream of the service's, which a flush ends.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from starlette.datastructures import QueryParams

from zerostream.core.parameters import END, OPEN
from zerostream.frontends.http.bodies import Body, only
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError, invalid
from zerostream.frontends.http.sockets import Socket
from zerostream.frontends.http.sound import ReplyAudio
from zerostream.frontends.http.speech import Speed
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import as_base64
from zerostream.workloads.speech.config import FRAME_SAMPLES, SAMPLE_RATE

OUTPUT_FORMAT = re.compile(r"(mp3|opus|pcm|wav|ulaw|alaw)_(8000|16000|22050|24000|32000|44100|48000)(?:_(\d\d|1\d\d))?")
DEFAULT_FORMAT = "mp3_44100_128"
# fmt: off
LANGUAGES = {
    "de": "german", "en": "english", "es": "spanish", "fr": "french", "it": "italian",
    "ja": "japanese", "ko": "korean", "pt": "portuguese", "ru": "russian", "zh": "chinese",
}
# fmt: on
MAX_CHARACTERS = 40_000
"""In one context, which is ElevenLabs' own limit for a request."""


class VoiceSettings(Body):
    speed: Speed = 1


class Addressed(Body):
    context_id: str | None = None


class ContextMessage(Addressed):
    text: str = ""
    flush: bool = False
    close_context: bool = False
    close_socket: bool = False


class OpeningMessage(ContextMessage):
    pronunciation_dictionary_locators: Annotated[Any, only([])] = None
    instructions: str | None = None
    voice_settings: VoiceSettings = VoiceSettings()


class WholeTextBody(Body):
    model_id: str | None = None
    language_code: str | None = None
    text: str
    instructions: str | None = None
    voice_settings: VoiceSettings = VoiceSettings()
    apply_text_normalization: Annotated[Any, only("auto", "off")] = None
    apply_language_text_normalization: Annotated[Any, only(False)] = None


@dataclass
class ContextText:
    text: str
    whole: bool
    """It came in one message, so it is spoken as the other routes would speak it."""
    ended: bool = False
    run: ServedStream | None = None

    def add(self, text: str) -> None:
        self.text += text
        if self.run:
            self.run.handle.send(text)

    def end(self) -> None:
        self.ended = True
        if self.run and not self.whole:
            self.run.handle.send(END)


@dataclass
class SpeechContext:
    name: str | None
    parameters: dict[str, Any]
    speed: float
    queue: asyncio.Queue[ContextText | None] = field(default_factory=asyncio.Queue)
    last: ContextText | None = None
    run: ServedStream | None = None
    characters: int = 0
    held: str = ""
    """Spaces and signs, which are not worth a stream until a word follows them."""
    flushed: bool = True
    closed: bool = False
    cancelled: bool = False
    earlier: SpeechContext | None = None
    """The turn that had the same name, and is still being spoken."""
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, text: str, whole: bool) -> None:
        self.characters += len(text)
        if self.characters > MAX_CHARACTERS:
            raise invalid("text", f"The context is too long: the limit is {MAX_CHARACTERS:,} characters.")
        self.flushed = self.flushed and not text.strip()
        if self.last and not self.last.ended:
            self.last.add(text)
        elif any(map(str.isalnum, text)):
            self.last, self.held = ContextText((self.held + text).lstrip(), whole), ""
            self.queue.put_nowait(self.last)
        else:
            self.held += text

    def end_utterance(self) -> None:
        self.held = ""
        if self.last and not self.last.ended:
            self.last.end()

    def close(self) -> None:
        """Clients end a turn with a flush and a close. They interrupt with a close alone, or with a second one."""
        if self.closed or not self.flushed:
            self.cancel()
        self.closed = True
        self.queue.put_nowait(None)

    def cancel(self) -> None:
        self.cancelled = True
        self.queue.put_nowait(None)
        for stopped in (self.run, self.earlier):
            if stopped:
                stopped.cancel()


class MultiStream(Socket):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        call.backend.workload("speech")
        self.format = _format(self.query)
        self.parameters = _parameters(call, self.query.get("model_id"), self.query.get("language_code"))
        if "seed" in self.query:
            self.parameters["seed"] = self._number("seed")
        if "inactivity_timeout" in self.query:
            self.idle_seconds = min(self._number("inactivity_timeout") or 1, self.idle_seconds)
        self.sentences = self.query.get("auto_mode", "").lower() == "true"
        """Each message is promised to end a sentence."""
        self.contexts: dict[str | None, SpeechContext] = {}
        self._failed: dict[str | None, None] = {}
        self._about: tuple[str | None, bool] = None, False
        """The context of the message in hand, and whether that closes it."""

    def _number(self, name: str) -> int:
        if not re.fullmatch(r"[0-9]{1,16}", self.query[name]):
            raise invalid(name, f"{name} must be a whole number.")
        return int(self.query[name])

    async def report(self, error: HttpError) -> None:
        (name, closes), self._about = self._about, (None, False)
        if name is not None and (context := self.contexts.get(name)) and not context.closed:
            context.cancel()
            context.closed = True
        await self._report(name, error, more_to_come=not closes)

    async def _report(self, name: str | None, error: HttpError, more_to_come: bool) -> None:
        """Text that is still on its way must not reopen a context that has failed, and be spoken from the middle."""
        if name is not None and more_to_come:
            self._failed = dict.fromkeys([*self._failed, name][-self.call.settings.max_socket_streams :])
        await self.send({"error": str(error), "code": error.code, "contextId": name})

    async def handle(self, content: Any) -> None:
        name = Addressed.of(content).context_id
        self._about = name, content.get("close_context") is True
        message, context = ContextMessage.of(content), self.contexts.get(name)
        if name in self._failed:
            if message.close_context:
                del self._failed[name]
        elif context or message.text:
            if context is None or (context.closed and message.text):  # its name may be used again
                context = self._open(name, OpeningMessage.of(content))
            context.add(message.text, whole=message.flush or self.sentences)
            if message.flush or self.sentences:
                context.end_utterance()
            context.flushed |= message.flush
            if message.close_context:
                context.close()
        if message.close_socket:
            self.closing = True
            for context in self.contexts.values():
                if not context.closed:
                    context.close()
        self._about = None, False

    def _open(self, name: str | None, message: OpeningMessage) -> SpeechContext:
        self.admit()
        own = message.own(self.call.backend.workload("speech").parameters, alone=False)
        parameters = {**self.parameters, **own, "instruct": message.instructions}
        context = SpeechContext(name, parameters, message.voice_settings.speed, earlier=self.contexts.get(name))
        self.contexts[name] = context
        self.spawn(self._speak(context))
        return context

    async def _speak(self, context: SpeechContext) -> None:
        if context.earlier:  # a client tells turns of one name apart only by their order
            await context.earlier.done.wait()
            context.earlier = None
        try:
            with ReplyAudio(self.call, *self.format, speed=context.speed) as sound:
                while (utterance := await context.queue.get()) and not context.cancelled:
                    await self._utter(context, utterance, sound)
                await self._audio(context, await sound.finish())
        except ConnectionResetError:
            raise
        except Exception as error:
            context.cancel()
            await self._report(context.name, self.call.failed(error), more_to_come=not context.closed)
        if self.contexts[context.name] is context:
            del self.contexts[context.name]
        await self.send({"isFinal": True, "contextId": context.name})
        context.done.set()

    async def _utter(self, context: SpeechContext, utterance: ContextText, sound: ReplyAudio) -> None:
        text = utterance.text if utterance.whole else OPEN
        context.run = utterance.run = run = await sound.speak({**context.parameters, "text": text})
        if context.cancelled:
            run.cancel()
        elif not utterance.whole:
            run.handle.send(utterance.text)
            if utterance.ended:
                run.handle.send(END)
        async for chunks in run.batches():
            await self._audio(context, await sound.add(chunks))
        utterance.ended = True  # a frame limit may have come first
        if not context.cancelled:
            timed = _alignment(utterance.text, run.receipt.steps * FRAME_SAMPLES / SAMPLE_RATE / context.speed)
            about = {"alignment": timed, "normalizedAlignment": timed, "receipt": run.receipt.to_json()}
            await self.send({"audio": None, "contextId": context.name, **about})

    async def _audio(self, context: SpeechContext, audio: bytes) -> None:
        if audio and not context.cancelled:
            await self.send({"audio": as_base64(audio), "contextId": context.name})


def _alignment(text: str, seconds: float) -> dict[str, list[Any]]:
    """An estimate, as the model gives none: every character takes as long. Clients learn from it what was spoken."""
    chars = list(" ".join(text.split()) + " ")
    each = seconds * 1e3 / len(chars)
    starts = [round(index * each) for index in range(len(chars))]
    return {"chars": chars, "charStartTimesMs": starts, "charDurationsMs": [round(each)] * len(chars)}


def _format(query: Mapping[str, str]) -> tuple[str, int, int | None]:
    if not (match := OUTPUT_FORMAT.fullmatch(query.get("output_format", DEFAULT_FORMAT))):
        raise invalid("output_format", f"output_format must be like pcm_24000, ulaw_8000 or {DEFAULT_FORMAT}.")
    return match[1], int(match[2]), int(match[3]) * 1000 if match[3] else None


def _parameters(call: Call, model: str | None, language: str | None) -> dict[str, Any]:
    if language and language not in LANGUAGES:
        raise invalid("language_code", f"language_code must be one of {', '.join(LANGUAGES)}.")
    voice = call.backend.voices.parameters(call.scope["path_params"]["voice"], model)
    return {**voice, "language": LANGUAGES.get(language or "")}


async def serve(call: Call) -> None:
    await MultiStream(call).serve()


async def create(call: Call) -> None:
    body, workload = WholeTextBody.of(await call.json()), call.backend.workload("speech")
    given = _parameters(call, body.model_id, body.language_code) | {"text": body.text, "instruct": body.instructions}
    given |= body.own(workload.parameters)
    with ReplyAudio(call, *_format(QueryParams(call.scope["query_string"])), speed=body.voice_settings.speed) as sound:
        run = await sound.speak(given)
        await call.stream(sound.of(run), sound.media_type, run.headers)
