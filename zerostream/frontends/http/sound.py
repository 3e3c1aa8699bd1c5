"""Speech on its way to a caller: its request, its speed and its format."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from itertools import count
from typing import Any, Self

from zerostream.frontends.http import streams
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.streams import ServedStream
from zerostream.media.encoders import FORMATS, SAMPLE_RATE, AudioEncoder
from zerostream.serving.jobs import StreamJob
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.narration_request import NarrationRequest, PacedRequest, converted
from zerostream.workloads.speech.request import SpeechRequest
from zerostream.workloads.speech.router import Router

Encoders = dict[int, AudioEncoder]
_NUMBERS = count()


class ReplyAudio:
    """A reply's audio, as an `AudioEncoder` on a worker of the server's makes it. Use it in a `with` block."""

    def __init__(
        self, call: Call, format: str, rate: int = SAMPLE_RATE, bit_rate: int | None = None, speed: float = 1
    ) -> None:
        self.media_type, self.speed = FORMATS[format].media_type, speed
        self._call, self._number, self._lossy = call, next(_NUMBERS), FORMATS[format].bit_rate is not None
        self._stretch, self._held, self._frames = speed, b"", 0
        self._worker, self._opening = None, None
        if (format, rate, speed) != ("pcm", SAMPLE_RATE, 1):
            self._worker = worker = call.backend.encoders.quietest
            worker.users += 1
            self._opening = worker.submit(_open, self._number, format, rate, bit_rate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self._worker and self._opening:
            self._worker.users -= 1
            for unwanted in (self._opening, self._worker.submit(_forget, self._number)):
                unwanted.add_done_callback(lambda reply: reply.cancelled() or reply.exception())

    async def speak(self, parameters: Mapping[str, Any]) -> ServedStream:
        """Start a request, whose chunks are for `add`."""
        call, asked = self._call, time.perf_counter()
        routed = isinstance(call.backend.workload("speech"), Router)
        job: Any = await streams.check(call, "speech", {**parameters, "speed": self.speed if routed else 1})
        # A narration sets its own pace, as its pauses must keep their length. Other speech is stretched on the worker.
        self._stretch = 1 if isinstance(job.request, NarrationRequest) else self.speed
        if isinstance(job.request, PacedRequest):
            job = StreamJob(job.workload, converted(job.request, SpeechRequest), job.options)
        if self._opening:
            await asyncio.shield(self._opening)  # a format that cannot be had is refused before any GPU time
        return ServedStream(call, job, asked)

    async def add(self, chunks: list[AudioChunk]) -> bytes:
        pcm, self._held = self._held + b"".join(chunk.pcm() for chunk in chunks), b""
        self._frames += sum(chunk.steps for chunk in chunks)
        if self._worker is None:
            return pcm
        if self._frames == 1 and (self._lossy or self._stretch != 1):
            self._held = pcm  # FFmpeg would keep most of a lone frame, and the rest would run out before the next
            return b""
        return await self._worker.submit(_add, self._number, pcm, self._stretch, False)

    async def finish(self) -> bytes:
        return await self._worker.submit(_add, self._number, self._held, self._stretch, True) if self._worker else b""

    async def of(self, run: ServedStream) -> AsyncIterator[bytes]:
        async for chunks in run.batches():
            yield await self.add(chunks)
        yield await self.finish()


def _open(encoders: Encoders, number: int, format: str, rate: int, bit_rate: int | None) -> None:
    encoders[number] = AudioEncoder(format, rate, bit_rate=bit_rate)


def _add(encoders: Encoders, number: int, pcm: bytes, speed: float, last: bool) -> bytes:
    encoder = encoders[number]
    return encoder.set_speed(speed) + encoder.add(pcm) + (encoder.finish() if last else b"")


def _forget(encoders: Encoders, number: int) -> None:
    encoders.pop(number, None)
