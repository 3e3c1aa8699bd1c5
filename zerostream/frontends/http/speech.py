"""`POST /v1/audio/speech`, and what the other speech routes share with it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from zerostream.frontends.http import streams
from zerostream.frontends.http.bodies import Body, Number, must, string_as
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import EVENT_STREAM, as_base64, event
from zerostream.media.encoders import FASTEST, SLOWEST, AudioEncoder
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import SAMPLE_RATE


class Sound:
    """An `AudioEncoder` for the event loop: FFmpeg works on a thread from the pool, and plain pcm takes none."""

    encoder: AudioEncoder

    def __init__(self, format: str, rate: int = SAMPLE_RATE, bit_rate: int | None = None, speed: float = 1) -> None:
        self._create = partial(AudioEncoder, format, rate, bit_rate=bit_rate, speed=speed)
        self._plain = (format, rate, speed) == ("pcm", SAMPLE_RATE, 1)

    async def open(self) -> Sound:
        self.encoder = await self._do(self._create)
        return self

    async def add(self, chunks: list[AudioChunk]) -> bytes:
        return await self._do(self.encoder.add, b"".join(chunk.pcm() for chunk in chunks))

    async def finish(self) -> bytes:
        return await self._do(self.encoder.finish)

    async def of(self, run: ServedStream) -> AsyncIterator[bytes]:
        async for chunks in run.batches():
            yield await self.add(chunks)
        yield await self.finish()

    async def _do(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments) if self._plain else await asyncio.to_thread(work, *arguments)


def _speed(speed: float) -> float:
    if not SLOWEST <= speed <= FASTEST:
        raise must(f"from {SLOWEST:g} to {FASTEST:g}")
    return speed


class VoiceId(Body):
    id: str


Speed = Annotated[Number, AfterValidator(_speed)]
VoiceName = Annotated[VoiceId | None, string_as(lambda name: {"id": name}, dict)]


class SpeechBody(Body):
    input: str
    instructions: str | None = None
    voice: VoiceName = None
    model: str | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: Speed = 1
    stream_format: Literal["audio", "sse"] = "audio"


def usage(run: ServedStream) -> dict[str, int]:
    """The output's tokens are frames."""
    read, made = sum(len(segment.tokens) for segment in run.request.segments), run.receipt.steps
    return {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}


async def create(call: Call) -> None:
    body, workload = SpeechBody.of(await call.json()), call.backend.workload("speech")
    voice = call.backend.voices.parameters(body.voice.id if body.voice else None, body.model)
    given = {**body.own(workload.parameters), **voice, "text": body.input, "instruct": body.instructions}
    sound = await Sound(body.response_format, speed=body.speed).open()
    run = await streams.start(call, "speech", given)
    if body.stream_format == "sse":
        await call.stream(_events(run, sound), EVENT_STREAM, run.headers)
    else:
        await call.stream(sound.of(run), sound.encoder.format.media_type, run.headers)


async def _events(run: ServedStream, sound: Sound) -> AsyncIterator[bytes]:
    async for audio in sound.of(run):
        yield audio and event({"type": "speech.audio.delta", "audio": as_base64(audio)})
    yield event({"type": "speech.audio.done", "usage": usage(run), "receipt": run.receipt.to_json()})
