"""A stream of video on the device: denoise a block, decode it, commit it to the window, and go on."""

from __future__ import annotations

import gc
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import Options, Store, Variants
from optim.cache import Cache
from optim.measure import tally
from optim.measure.fidelity import Fidelity, picture_fidelity
from zerostream.core.engine import Engine, Session, Trace
from zerostream.core.events import Chunk
from zerostream.workloads.readback import Readback
from zerostream.workloads.video import memory
from zerostream.workloads.video.config import FULL, MISSING_FRAMES, SIGMAS, SIZES, WINDOW_BLOCKS
from zerostream.workloads.video.decoders import State, Taehv
from zerostream.workloads.video.denoiser import Conditioning
from zerostream.workloads.video.fused_taehv import fuse_taehv
from zerostream.workloads.video.request import VideoRequest
from zerostream.workloads.video.session import LatentBlock as LatentBlock
from zerostream.workloads.video.session import VideoChunk as VideoChunk
from zerostream.workloads.video.session import VideoSession
from zerostream.workloads.video.timeline import Timeline
from zerostream.workloads.video.weights import VideoWeights

SLOTS = 4
"""The most contexts, of any sizes, that are kept."""
Slot = tuple[tuple[int, int], int]


@dataclass(frozen=True)
class VideoTrace(Trace):
    """`choices` are three clean blocks and a noisy fourth; `outputs` is one pass's velocity for the fourth."""

    encoded: Tensor
    pictures: Tensor


class VideoEngine(Engine):
    """A window is too large to copy between turns, so each slot has a context of its own, made when first needed."""

    def __init__(self, parts: VideoWeights, device: torch.device, dtype: torch.dtype, store: Store) -> None:
        self.parts, self.config, self.device, self.dtype, self.store = parts, parts.config, device, dtype, store
        self.lean = self.config.width >= FULL.width and memory.available_bytes(device) < memory.ROOMY_BYTES
        self.slots = 1 if self.lean else SLOTS
        self.forms = memory.Forms(partial(parts.model, device, dtype), device, store, self.lean)
        self._placed: Cache[str, Any] = Cache("upload")
        self._contexts: Cache[Slot, Conditioning] = Cache("upload")
        self._recent: list[Slot] = []
        self._taken: set[Slot] = set()

    @property
    def context(self) -> Conditioning:
        """The one that the next request of the model's own size would get."""
        with self._slot(None, Options()) as (context, _):
            return context

    @property
    def generator(self) -> torch.Generator:
        return self.context.generator

    def open(self, request: VideoRequest, options: Options) -> Session:
        return VideoSession(self, request, options)

    def blocks(
        self, request: VideoRequest, options: Options, timeline: Timeline | None = None
    ) -> Generator[LatentBlock | Chunk | None, None, None]:
        """Queue the work. Yields each block, and None after each pass so that the caller can look up."""
        with self._slot(request.picture, options) as (context, options):
            denoiser, decode = context.denoiser(options), self._decoder(request.decoder, options)
            timeline, state = timeline or Timeline(request.cues), State()
            for index in range(request.max_steps):
                if cue := timeline.begin(index):
                    context.prompt(self.encode(cue.tokens), options)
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
                yield LatentBlock(latent, pictures)
                if index + 1 < request.max_steps:
                    if not timeline.cuts_at(index + 1):
                        denoiser.commit(latent)
                    yield None

    def encode(self, tokens: tuple[int, ...]) -> Tensor:
        """The prompt's rows, then zeros. Leaving the padding out of the encoder is the same as masking it."""
        encoder = self._placed.get("text", self._text_encoder)
        rows = encoder(input_ids=torch.tensor([tokens], device=self.device)).last_hidden_state[0]
        return F.pad(rows, (0, 0, 0, self.config.text_tokens - len(rows)))

    def trace(self, request: VideoRequest, options: Options, forced: Trace | None = None) -> VideoTrace:
        """One pass over a full window. Rollouts would not do: they drift apart after any rounding at all."""
        with self._slot(request.picture, options) as (context, options):
            denoiser, last = context.denoiser(options), len(SIGMAS) - 1
            encoded = forced.encoded if isinstance(forced, VideoTrace) else self.encode(request.cues[0].tokens)
            context.prompt(encoded, options)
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
    def _slot(self, picture: tuple[int, int] | None, options: Options) -> Iterator[tuple[Conditioning, Options]]:
        """A free context for pictures of this size, and the switches that run at that size."""
        picture = height, width = picture or self.config.picture
        if options.aoti and picture != self.config.picture and f"{width}x{height}" not in SIZES:
            tally.skip("aoti", f"each size needs packages of its own, and only {', '.join(SIZES)} get them")
            options = replace(options, aoti=False)
        slot = next((picture, index) for index in count() if (picture, index) not in self._taken)
        self._recent = [*(each for each in self._recent if each != slot), slot]
        spare = [each for each in self._recent[:-1] if each not in self._taken]
        if unwanted := spare[: max(0, len(self._recent) - (self.slots or SLOTS))]:
            for each in unwanted:
                self._recent.remove(each)
                self._contexts.discard(each)
            gc.collect()
        self._taken.add(slot)
        try:
            model = self.forms[options]
            yield self._contexts.get(slot, lambda: Conditioning(model, self.store, self.forms, picture)), options
        finally:
            self._taken.remove(slot)

    def _text_encoder(self) -> nn.Module:
        if self.lean:
            return memory.OffloadedEncoder(self.parts.host_text_encoder(self.device), self.device, self.dtype)
        return self.parts.text_encoder(self.device, self.dtype)

    def _decoder(self, name: str, options: Options) -> nn.Module:
        """Placed when first needed, as most requests never use the Wan VAE."""

        def build() -> Variants[Any]:
            decoder: Any = self.parts.decoder(name, self.device, self.dtype)
            if isinstance(decoder, Taehv):
                decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            return Variants(decoder, fusion=fuse_taehv)

        return self._placed.get(name, build)[Options(fusion=options.fusion and name == "taehv")]
