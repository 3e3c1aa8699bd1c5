"""Engines that run no model, and emit chunks of the real size at a set pace. A CPU's own pace hides a page's faults."""

from __future__ import annotations

import io
import time
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from functools import cache
from itertools import chain, repeat
from typing import Any

import av
import numpy as np

from optim import Options
from zerostream.core.engine import Engine, Session, Trace
from zerostream.core.events import Chunk, Ending, Status, Step
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import CODEBOOKS, FRAME_SAMPLES, SAMPLE_RATE
from zerostream.workloads.speech.request import RAMP, SpeechRequest
from zerostream.workloads.video import Video, mp4
from zerostream.workloads.video.config import BLOCK_FRAMES, FPS, frames_in
from zerostream.workloads.video.engine import VideoChunk
from zerostream.workloads.video.request import VideoRequest

CHARACTERS_A_SECOND = 15
GROUP = int(mp4.X264["g"])


class Pace:
    def __init__(self, real_time: float) -> None:
        self.real_time = real_time
        """Seconds of output a second."""
        self.ended: list[float] = []
        """When each request left the engine."""


class PacedEngine(Engine):
    def __init__(self, make: Callable[[Any], Iterator[Chunk | Status]], step_seconds: float, pace: Pace) -> None:
        self.make, self.step_seconds, self.pace = make, step_seconds, pace

    def open(self, request: Any, options: Options) -> Session:
        return Session(request, options, self._steps(request))

    def trace(self, request: Any, options: Options, forced: Trace | None = None) -> Trace:
        raise TypeError("A double has no logits to trace.")

    def _steps(self, request: Any) -> Generator[Any, None, Ending]:
        due = time.monotonic()
        try:
            for event in self.make(request):
                for _ in range(getattr(event, "steps", 0)):
                    due += self.step_seconds / self.pace.real_time
                    time.sleep(max(0, due - time.monotonic()))
                    yield Step()
                yield event
        finally:
            self.pace.ended.append(time.monotonic())
        return Ending("end_token")


class SpeechDouble(Speech):
    """A rising tone that follows the seed, for as long as the text would take to say."""

    def __init__(self, real_time: float, noise: bool = True) -> None:
        super().__init__("seeded-tiny")
        self.pace, self.noise = Pace(real_time), noise

    def start(self, *_: Any) -> Any:
        return PacedEngine(self._chunks, FRAME_SAMPLES / SAMPLE_RATE, self.pace)

    def _chunks(self, request: SpeechRequest) -> Iterator[Chunk | Status]:
        sizes, made, count = chain(RAMP, repeat(RAMP[-1])), 0, len(request.segments)
        for number, segment in enumerate(request.segments, 1):
            yield Status(f"Speaking segment {number} of {count}…", (number - 1) / count)
            length = round(len(segment.text) / CHARACTERS_A_SECOND * SAMPLE_RATE / FRAME_SAMPLES)
            end = min(request.max_steps, made + length)
            while frames := min(next(sizes), end - made):
                times = np.arange(made * FRAME_SAMPLES, (made + frames) * FRAME_SAMPLES) / SAMPLE_RATE
                tone = np.sin((1000 + request.seed % 1000 + times) * times) * np.sin(times) / 4
                codes, made = np.zeros((frames, CODEBOOKS), np.int64), made + frames
                yield AudioChunk(
                    frames, tone.astype(np.float32), codes, seeded=self.noise, segment=number, words=segment.text
                )


class VideoDouble(Video):
    """Noise, which takes the encoder's whole bit rate."""

    def __init__(self, real_time: float, height: int = 480, width: int = 832) -> None:
        super().__init__("seeded-tiny")
        self.pace, self.clip = Pace(real_time), _noise(height, width)

    def start(self, *_: Any) -> Any:
        return PacedEngine(self._chunks, BLOCK_FRAMES / FPS, self.pace)

    def _chunks(self, request: VideoRequest) -> Iterator[Chunk]:
        """One group of pictures over and over, as no CPU core encodes at a GPU's pace."""
        with av.open(io.BytesIO(self.clip), "r") as source:
            group = [(bytes(each), each.is_keyframe) for each in source.demux() if each.size][GROUP:]
            for block in range(request.max_steps):
                packets = []
                for index in range(frames_in(block), frames_in(block + 1)):
                    content, key = group[index % GROUP]
                    packets.append(packet := av.Packet(content))
                    packet.is_keyframe, packet.time_base, packet.pts, packet.dts = key, Fraction(1, FPS), index, index
                yield VideoChunk(1, len(packets), mp4.fragment(source.streams.video[0], packets, block + 1))


@cache
def _noise(height: int, width: int) -> bytes:
    """Two groups of pictures. By the second, the encoder has settled on its bit rate."""
    random = np.random.default_rng(0)
    still = random.integers(0, 200, (height // 16, width // 16, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    frames = np.stack([still + random.integers(0, 40, (height, width, 1), np.uint8) for _ in range(2 * GROUP)])
    return mp4.Mp4Encoder(height, width).add(frames, last=True)
