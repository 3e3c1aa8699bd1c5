"""A stream of video on the device: denoise a block, decode it, commit it to the window, and go on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import Options, Store, Variants
from optim.measure import tally
from zerostream.core.engine import Engine, Trace
from zerostream.core.errors import RunError
from zerostream.core.events import Chunk, Ending, Step
from zerostream.core.fidelity import Fidelity, picture_fidelity
from zerostream.workloads.readback import Readback
from zerostream.workloads.video import mp4
from zerostream.workloads.video.config import FPS, MISSING_FRAMES, SIGMAS, WINDOW_BLOCKS, frames_in
from zerostream.workloads.video.decoders import State, Taehv, as_bytes
from zerostream.workloads.video.denoiser import Context, Denoiser
from zerostream.workloads.video.fused_taehv import fuse_taehv
from zerostream.workloads.video.request import VideoRequest
from zerostream.workloads.video.weights import VideoWeights

T = TypeVar("T")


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


class VideoEngine(Engine):
    def __init__(self, parts: VideoWeights, device: torch.device, dtype: torch.dtype, store: Store) -> None:
        self.parts, self.config, self.device, self.dtype = parts, parts.config, device, dtype
        self.context = Context(parts.model(device, dtype), store)
        self.generator = torch.Generator(device)
        self._placed: dict[str, tuple[Any, tally.Cost]] = {}

    def stream(self, request: VideoRequest, options: Options) -> Generator[Step | Chunk, None, Ending]:
        if request.steady:
            yield from self._overlapped(self.blocks(request, options), lambda pictures, last: b"", request.max_steps)
        else:
            with closing(mp4.Encoder(*self.config.picture)) as encoder:
                yield from self._overlapped(self.blocks(request, options), encoder.add, request.max_steps)
        frames = frames_in(request.max_steps)
        return Ending("length", {"frames": frames, "video_seconds": frames / FPS, "decoder": request.decoder})

    def blocks(self, request: VideoRequest, options: Options) -> Iterator[Block | Chunk | None]:
        """Queue the work. Yields each block, and None after each pass so that the caller can look up."""
        denoiser, decode = self.context.denoiser(options), self._decoder(request.decoder, options)
        cues, state = {cue.block: cue for cue in request.cues}, State()
        for index in range(request.max_steps):
            if cue := cues.get(index):
                self.context.prompt(self.encode(cue.tokens))
                if cue.cut:
                    self._new_scene(request.seed)
                    state.clear()
            if request.steady and not index:
                self.context.window.fill_with_noise(self.generator)
                Readback(self._noise()).wait()
                yield VideoChunk(0, 0, b"")  # starts the clock, with nothing left in the GPU's queue
                denoiser.commit(self._noise())
            latent = self._noise()
            for step in range(len(SIGMAS)):
                latent = self._step(denoiser, latent, step)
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
        encoder = self._part("text", lambda: self.parts.text_encoder(self.device, self.dtype))
        rows = encoder(input_ids=torch.tensor([tokens], device=self.device)).last_hidden_state[0]
        return F.pad(rows, (0, 0, 0, self.config.text_tokens - len(rows)))

    def trace(self, request: VideoRequest, options: Options, forced: Trace | None = None) -> VideoTrace:
        """One pass over a full window. Rollouts would not do: they drift apart after any rounding at all."""
        denoiser, last = self.context.denoiser(options), len(SIGMAS) - 1
        encoded = forced.encoded if isinstance(forced, VideoTrace) else self.encode(request.cues[0].tokens)
        self.context.prompt(encoded)
        self._new_scene(request.seed)
        latents = []
        for index in range(WINDOW_BLOCKS):
            finished = index < WINDOW_BLOCKS - 1
            latent = forced.choices[index] if forced else self._noise()
            for step in range(0 if forced else last + finished):
                latent = self._step(denoiser, latent, step)
            latents.append(latent)
            if finished:
                denoiser.commit(latent)
        velocity = denoiser.velocity(latent, last)
        pictures = self._decoder("taehv", options)(latent - SIGMAS[last] * velocity, {}).float().clamp(0, 1)
        return VideoTrace(torch.stack(latents), velocity, encoded, pictures)

    def fidelity(self, reference: Any, candidate: Any) -> Fidelity:
        return picture_fidelity(reference.outputs, candidate.outputs, reference.pictures, candidate.pictures)

    def _overlapped(
        self, work: Iterator[Block | Chunk | None], encode: Callable[[Any, bool], bytes], blocks: int
    ) -> Iterator[Step | Chunk]:
        """A second thread waits for each block and encodes it, while this one keeps the GPU's queue full."""

        def finish(block: Block, last: bool) -> VideoChunk:
            pictures = block.wait().numpy()
            return VideoChunk(1, len(pictures), encode(pictures, last))

        pending: Future[VideoChunk] | None = None
        with ThreadPoolExecutor(1, "zerostream-h264") as thread:
            for event in work:
                if pending and (event or pending.done()):
                    chunk, pending = pending.result(), None
                    yield from (Step(), chunk)
                if isinstance(event, Block):
                    blocks -= 1
                    pending = thread.submit(finish, event, not blocks)
                elif event:
                    yield from (Step(), event)
            if pending:
                yield from (Step(), pending.result())

    def _step(self, denoiser: Denoiser, latent: Tensor, step: int) -> Tensor:
        """Predict the clean latent and, except at the last step, noise it again to the next level."""
        clean = latent - SIGMAS[step] * denoiser.velocity(latent, step)
        return clean.lerp(self._noise(), SIGMAS[step + 1]) if step + 1 < len(SIGMAS) else clean

    def _new_scene(self, seed: int) -> None:
        self.context.window.move_to(0)
        self.generator.manual_seed(seed)

    def _noise(self) -> Tensor:
        return torch.randn(self.config.latent_shape, generator=self.generator, device=self.device)

    def _decoder(self, name: str, options: Options) -> nn.Module:
        def build() -> Variants[Any]:
            decoder: Any = self.parts.decoder(name, self.device, self.dtype)
            if isinstance(decoder, Taehv):
                decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            return Variants(decoder, fusion=fuse_taehv)

        return self._part(name, build)[Options(fusion=options.fusion and name == "taehv")]

    def _part(self, name: str, build: Callable[[], T]) -> T:
        """Placed when first needed: most requests never use the Wan VAE, and a float32 twin needs no text encoder."""
        if name not in self._placed:
            with tally.setup("upload") as cost:
                self._placed[name] = build(), cost
        part, cost = self._placed[name]
        tally.use(cost)
        return part
