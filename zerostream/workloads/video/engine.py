"""A stream of video on the device: denoise a block, decode it, commit it to the window, and go on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import Options, Store, Variants
from optim.cache import Cache
from zerostream.core.engine import Engine, Session, Steps, Trace
from zerostream.core.errors import RunError
from zerostream.core.events import Chunk, Ending, Step
from zerostream.core.fidelity import Fidelity, picture_fidelity
from zerostream.workloads.readback import Readback
from zerostream.workloads.video import mp4
from zerostream.workloads.video.config import FPS, MISSING_FRAMES, SIGMAS, WINDOW_BLOCKS, frames_in
from zerostream.workloads.video.decoders import State, Taehv, as_bytes
from zerostream.workloads.video.denoiser import Context
from zerostream.workloads.video.fused_taehv import fuse_taehv
from zerostream.workloads.video.request import VideoRequest
from zerostream.workloads.video.weights import VideoWeights

SLOTS = 4


@dataclass(frozen=True)
class VideoChunk(Chunk):
    frames: int
    fragment: bytes
    """The next piece of a fragmented MP4."""


@dataclass(frozen=True)
class VideoTrace(Trace):
    """`choices` are three clean blocks and a noisy fourth; `outputs` is one pass's velocity for the fourth."""

    encoded: Tensor
    pictures: Tensor


class Block:
    """A block's pictures, on their way to the host."""

    def __init__(self, latent: Tensor, pictures: Tensor) -> None:
        self._finite, self._pictures = Readback(latent.isfinite().all()), Readback(as_bytes(pictures))

    def wait(self) -> Tensor:
        if not self._finite.wait():
            raise RunError("The model's latents are not finite: the checkpoint is damaged, or its values overflowed.")
        return self._pictures.wait()


class VideoSession(Session):
    request: VideoRequest

    def __init__(self, engine: VideoEngine, request: VideoRequest, options: Options) -> None:
        self.engine, self.made = engine, 0
        super().__init__(request, options, self._film())

    def ending(self, reason: str = "cancelled") -> Ending:
        frames = frames_in(self.made)
        return Ending(reason, {"frames": frames, "video_seconds": frames / FPS, "decoder": self.request.decoder})

    def _film(self) -> Steps:
        with closing(self.engine.blocks(self.request, self.options)) as work:
            if self.request.steady:
                yield from self._overlapped(work, lambda pictures, last: b"")
            else:
                with closing(mp4.Encoder(*self.engine.config.picture)) as encoder:
                    yield from self._overlapped(work, encoder.add)
        return self.ending("length")

    def _overlapped(
        self, work: Iterator[Block | Chunk | None], encode: Callable[[Any, bool], bytes]
    ) -> Iterator[Step | Chunk | None]:
        """A second thread waits for each block and encodes it, while this one keeps the GPU's queue full."""

        def finish(block: Block, last: bool) -> VideoChunk:
            pictures = block.wait().numpy()
            return VideoChunk(1, len(pictures), encode(pictures, last))

        def deliver(chunk: Chunk) -> Iterator[Step | Chunk]:
            yield Step()
            self.made += chunk.steps
            yield chunk

        pending: Future[VideoChunk] | None = None
        with ThreadPoolExecutor(1, "zerostream-h264") as thread:
            for event in work:
                if pending and (event or pending.done()):
                    chunk, pending = pending.result(), None
                    yield from deliver(chunk)
                if isinstance(event, Block):
                    pending = thread.submit(finish, event, self.made + 1 == self.request.max_steps)
                elif event:
                    yield from deliver(event)
                else:
                    if self.crowded and self.engine.device.type == "cuda":  # or others would wait behind whole blocks
                        torch.cuda.current_stream().synchronize()
                    yield None
            if pending:
                yield from deliver(pending.result())


class VideoEngine(Engine):
    """A window is too large to copy between turns, so each slot has a context of its own, made when first needed."""

    def __init__(self, parts: VideoWeights, device: torch.device, dtype: torch.dtype, store: Store) -> None:
        self.parts, self.config, self.device, self.dtype, self.store = parts, parts.config, device, dtype, store
        self.context = Context(parts.model(device, dtype), store)
        self._placed: Cache[str | int, Any] = Cache("upload")
        self._taken: set[int] = set()

    def open(self, request: VideoRequest, options: Options) -> Session:
        return VideoSession(self, request, options)

    def blocks(self, request: VideoRequest, options: Options) -> Generator[Block | Chunk | None, None, None]:
        """Queue the work. Yields each block, and None after each pass so that the caller can look up."""
        with self._slot() as context:
            denoiser, decode = context.denoiser(options), self._decoder(request.decoder, options)
            cues, state = {cue.block: cue for cue in request.cues}, State()
            for index in range(request.max_steps):
                if cue := cues.get(index):
                    context.prompt(self.encode(cue.tokens))
                    if cue.cut:
                        context.new_scene(request.seed)
                        state.clear()
                if request.steady and not index:
                    context.window.fill_with_noise(context.generator)
                    Readback(context.noise()).wait()
                    yield VideoChunk(0, 0, b"")  # starts the clock, with nothing left in the GPU's queue
                    denoiser.commit(context.noise())
                latent = context.noise()
                for step in range(len(SIGMAS)):
                    latent = context.denoise(denoiser, latent, step)
                    yield None
                pictures = decode(latent, state)
                if index and cue and cue.cut:  # hold the scene's first picture, so that the timeline keeps its times
                    pictures = torch.cat((pictures[:1].expand(MISSING_FRAMES, -1, -1, -1), pictures))
                yield Block(latent, pictures)
                following = cues.get(index + 1)
                if index + 1 < request.max_steps and not (following and following.cut):
                    denoiser.commit(latent)
                    yield None

    def encode(self, tokens: tuple[int, ...]) -> Tensor:
        """The prompt's rows, then zeros. Leaving the padding out of the encoder is the same as masking it."""
        encoder = self._placed.get("text", lambda: self.parts.text_encoder(self.device, self.dtype))
        rows = encoder(input_ids=torch.tensor([tokens], device=self.device)).last_hidden_state[0]
        return F.pad(rows, (0, 0, 0, self.config.text_tokens - len(rows)))

    def trace(self, request: VideoRequest, options: Options, forced: Trace | None = None) -> VideoTrace:
        """One pass over a full window. Rollouts would not do: they drift apart after any rounding at all."""
        with self._slot() as context:
            denoiser, last = context.denoiser(options), len(SIGMAS) - 1
            encoded = forced.encoded if isinstance(forced, VideoTrace) else self.encode(request.cues[0].tokens)
            context.prompt(encoded)
            context.new_scene(request.seed)
            latents = []
            for index in range(WINDOW_BLOCKS):
                finished = index < WINDOW_BLOCKS - 1
                latent = forced.choices[index] if forced else context.noise()
                for step in range(0 if forced else last + finished):
                    latent = context.denoise(denoiser, latent, step)
                latents.append(latent)
                if finished:
                    denoiser.commit(latent)
            velocity = denoiser.velocity(latent, last)
        pictures = self._decoder("taehv", options)(latent - SIGMAS[last] * velocity, {}).float().clamp(0, 1)
        return VideoTrace(torch.stack(latents), velocity, encoded, pictures)

    def fidelity(self, reference: Any, candidate: Any) -> Fidelity:
        return picture_fidelity(reference.outputs, candidate.outputs, reference.pictures, candidate.pictures)

    @contextmanager
    def _slot(self) -> Iterator[Context]:
        slot, first = next(slot for slot in count() if slot not in self._taken), self.context
        self._taken.add(slot)
        try:
            yield self._placed.get(slot, lambda: Context(first.model, self.store, first.variants)) if slot else first
        finally:
            self._taken.remove(slot)

    def _decoder(self, name: str, options: Options) -> nn.Module:
        """Placed when first needed, as most requests never use the Wan VAE."""

        def build() -> Variants[Any]:
            decoder: Any = self.parts.decoder(name, self.device, self.dtype)
            if isinstance(decoder, Taehv):
                decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            return Variants(decoder, fusion=fuse_taehv)

        return self._placed.get(name, build)[Options(fusion=options.fusion and name == "taehv")]
