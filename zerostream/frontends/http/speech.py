"""`POST /v1/audio/speech`, and what the other speech routes share with it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from zerostream.frontends.http.call import Call, Run
from zerostream.frontends.http.errors import invalid
from zerostream.frontends.http.fields import Fields
from zerostream.frontends.http.wire import EVENT_STREAM, as_base64, event
from zerostream.media.encoders import FASTEST, SLOWEST, AudioEncoder
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import SAMPLE_RATE

FORMATS = ("mp3", "opus", "aac", "flac", "wav", "pcm")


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

    async def of(self, run: Run) -> AsyncIterator[bytes]:
        async for chunks in run.batches():
            yield await self.add(chunks)
        yield await self.finish()

    async def _do(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments) if self._plain else await asyncio.to_thread(work, *arguments)


def take_voice(fields: Fields, default: str | None = None) -> str | None:
    if isinstance(fields.left.get("voice"), dict):
        return fields.inner("voice").require("id", str)
    return fields.take("voice", str, default)


def take_speed(fields: Fields, default: float = 1) -> float:
    if not SLOWEST <= (speed := fields.take("speed", float, default)) <= FASTEST:
        raise invalid("speed", f"speed must be from {SLOWEST:g} to {FASTEST:g}.")
    return speed


def usage(run: Run) -> dict[str, int]:
    """The output's tokens are frames."""
    read, made = sum(len(segment.tokens) for segment in run.request.segments), run.receipt.steps
    return {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}


async def create(call: Call) -> None:
    fields = await call.fields()
    call.api.workload("speech")
    text, instructions = fields.require("input", str), fields.take("instructions", str)
    voice = call.api.voices.parameters(take_voice(fields), fields.take("model", str))
    sound = Sound(fields.choose("response_format", *FORMATS), speed=take_speed(fields))
    as_events = fields.choose("stream_format", "audio", "sse") == "sse"
    own = call.own("speech", fields)
    fields.finish()
    await sound.open()
    run = await call.start("speech", {**own, **voice, "text": text, "instruct": instructions})
    if as_events:
        await call.stream(_events(run, sound), EVENT_STREAM, run.headers)
    else:
        await call.stream(sound.of(run), sound.encoder.format.media_type, run.headers)


async def _events(run: Run, sound: Sound) -> AsyncIterator[bytes]:
    async for audio in sound.of(run):
        yield audio and event({"type": "speech.audio.delta", "audio": as_base64(audio)})
    yield event({"type": "speech.audio.done", "usage": usage(run), "receipt": run.receipt.to_json()})
