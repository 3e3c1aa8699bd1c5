"""One video request: its blocks, encoded on a second thread and, if it is live, kept to the pace of playback."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from optim import Options
from zerostream.core.engine import Session, Steps
from zerostream.core.errors import RunError
from zerostream.core.events import Chunk, Ending, Step
from zerostream.workloads.readback import Readback
from zerostream.workloads.video import mp4
from zerostream.workloads.video.config import BLOCK_FRAMES, FPS, VideoConfig, frames_in
from zerostream.workloads.video.decoders import as_bytes
from zerostream.workloads.video.request import Cue, VideoRequest
from zerostream.workloads.video.timeline import Timeline


@dataclass(frozen=True)
class VideoChunk(Chunk):
    frames: int
    fragment: bytes
    """The next piece of a fragmented MP4."""
    steered: Cue | None = None
    """The prompt that was sent to a live video, if it takes effect with this block."""


class LatentBlock:
    """A block's pictures, on their way to the host."""

    def __init__(self, latent: Tensor, pictures: Tensor) -> None:
        self._finite, self._pictures = Readback(latent.isfinite().all()), Readback(as_bytes(pictures))

    def wait(self) -> Tensor:
        if not self._finite.wait():
            raise RunError("The model's latents are not finite: the checkpoint is damaged, or its values overflowed.")
        return self._pictures.wait()


class BlockSource(Protocol):
    """What a session needs of its engine."""

    config: VideoConfig
    device: torch.device
    lean: bool

    def blocks(
        self, request: VideoRequest, options: Options, timeline: Timeline
    ) -> Generator[LatentBlock | Chunk | None, None, None]: ...


class VideoSession(Session):
    request: VideoRequest

    def __init__(self, engine: BlockSource, request: VideoRequest, options: Options) -> None:
        self.engine, self.made, self.timeline = engine, 0, Timeline(request.cues)
        self.picture = request.picture or engine.config.picture
        self._dry_at = self._block_began = 0.0
        super().__init__(request, options, self._film())

    def send(self, message: object) -> None:
        self.timeline.steer(message) if isinstance(message, Cue) else super().send(message)

    def ending(self, reason: str = "cancelled") -> Ending:
        frames, (height, width) = frames_in(self.made), self.picture
        details = {"frames": frames, "video_seconds": frames / FPS, "decoder": self.request.decoder}
        details |= {"size": f"{width}x{height}", "timeline": self.timeline.written(self.made)}
        lean = "GPU memory was short, so the text encoder stayed on the host, and fp8 kept no BF16 originals."
        note = " ".join([*self.timeline.unused(self.made), *[lean] * self.engine.lean])
        return Ending(reason, {**details, "memory": "lean" if self.engine.lean else "resident"}, note or None)

    def _film(self) -> Steps:
        with closing(self.engine.blocks(self.request, self.options, self.timeline)) as work:
            if self.request.steady:
                yield from self._overlapped(work, lambda pictures: b"")
            else:
                with closing(mp4.Mp4Encoder(*self.picture)) as encoder:
                    yield from self._overlapped(work, encoder.add)
        return self.ending("length")

    def _overlapped(
        self, work: Iterator[LatentBlock | Chunk | None], encode: Callable[[Any], bytes]
    ) -> Iterator[Step | Chunk | None]:
        """A second thread waits for each block and encodes it, while this one keeps the GPU's queue full."""

        def finish(block: LatentBlock, index: int) -> VideoChunk:
            pictures = block.wait().numpy()
            return VideoChunk(1, len(pictures), encode(pictures), self.timeline.steered(index))

        def deliver(chunk: Chunk) -> Iterator[Step | Chunk]:
            yield Step()
            self.made += chunk.steps
            yield chunk

        pending: Future[VideoChunk] | None = None
        with ThreadPoolExecutor(1, "zerostream-h264") as thread:
            for event in work:
                if pending and (event or pending.done() or self.request.live):
                    chunk, pending = pending.result(), None
                    yield from deliver(chunk)
                    if self.request.live:
                        self._pace(chunk)
                if isinstance(event, LatentBlock):
                    pending = thread.submit(finish, event, self.made)
                elif event:
                    yield from deliver(event)
                else:
                    if self.crowded and self.engine.device.type == "cuda":  # or others would wait behind whole blocks
                        torch.cuda.current_stream().synchronize()
                    yield None
            if pending:
                yield from deliver(pending.result())

    def _pace(self, delivered: VideoChunk) -> None:
        """Begin the next block as late as is safe, and never before the viewer has reached this one."""
        now = time.perf_counter()
        took = now - self._block_began if self._block_began else BLOCK_FRAMES / FPS
        self._dry_at = max(self._dry_at, now) + delivered.frames / FPS
        self.resume_at = self._dry_at - min(BLOCK_FRAMES / FPS, 1.5 * took + 0.15)
        self._block_began = max(now, self.resume_at)
