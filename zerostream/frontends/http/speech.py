"""`POST /v1/audio/speech`, and what the other speech routes share with it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from pydantic import AfterValidator

from zerostream.frontends.http.bodies import Body, Number, must, string_as
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.sound import ReplyAudio
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import EVENT_STREAM, as_base64, event
from zerostream.media.encoders import FASTEST, SLOWEST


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
    with ReplyAudio(call, body.response_format, speed=body.speed) as sound:
        run = await sound.speak(given)
        if body.stream_format == "sse":
            await call.stream(_events(run, sound), EVENT_STREAM, run.headers)
        else:
            await call.stream(sound.of(run), sound.media_type, run.headers)


async def _events(run: ServedStream, sound: ReplyAudio) -> AsyncIterator[bytes]:
    async for audio in sound.of(run):
        yield audio and event({"type": "speech.audio.delta", "audio": as_base64(audio)})
    yield event({"type": "speech.audio.done", "usage": usage(run), "receipt": run.receipt.to_json()})
