"""Video as the front ends and the service see it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from optim import Options, Store
from zerostream.core.errors import RequestError, RunError
from zerostream.core.parameters import request_method
from zerostream.core.requests import checked_seed, checked_text
from zerostream.core.workload import Workload
from zerostream.workloads.video import mp4
from zerostream.workloads.video.config import BLOCK_FRAMES, FPS, FULL, SEEDED, SIGMAS, SIZES, WINDOW_BLOCKS, frames_in
from zerostream.workloads.video.engine import SLOTS, VideoChunk, VideoEngine
from zerostream.workloads.video.loader import SGF_PLUS, CheckpointWeights
from zerostream.workloads.video.parameters import VideoParameters
from zerostream.workloads.video.request import (
    MAX_CHARACTERS,
    MISPLACED_CUT,
    Cue,
    VideoRequest,
    checked_blocks,
    checked_size,
    checked_timeline,
)
from zerostream.workloads.video.weights import SeededWeights, VideoWeights

DEFAULT_MODEL = SGF_PLUS
MIN_GPU_GB = 11
"""The full-size model's weights pass through the GPU in BF16, beside their FP8 copies."""


class Video(Workload):
    """Creating one downloads at most a config."""

    name = "video"
    step_name = "block"
    parameters, slots = VideoParameters, SLOTS
    step_seconds = BLOCK_FRAMES / FPS
    fidelity_steps = 1
    step_functions = (*["denoise"] * len(SIGMAS), "write")
    inapplicable = MappingProxyType({"predictor_graph": "does not apply: only speech has a codebook predictor"})
    extras = ("fp8_attention",)
    steady_note = (
        "Speed is the steady state's, decoding included: timed runs begin with the window full of noise, and leave "
        "out H.264 encoding, which overlaps generation. The first chunk is timed on a real stream."
    )

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        self.parts: VideoWeights = SeededWeights(SEEDED[model]) if model in SEEDED else CheckpointWeights(model)
        self.model, self.config, self.weights = model, self.parts.config, self.parts.weights

    request = request_method(VideoParameters, VideoRequest)

    def check(self, given: VideoParameters) -> VideoRequest:
        prompt, steps = (
            checked_text(given.prompt, "prompt", MAX_CHARACTERS),
            checked_blocks(given.seconds, given.blocks),
        )
        changes, seed = [(0, prompt, True), *checked_timeline(given.timeline, steps)], checked_seed(given.seed)
        picture = checked_size(given.size) if given.size else None
        cues = tuple(self._cue(block, text, cut) for block, text, cut in changes)
        return VideoRequest(
            seed=seed, max_steps=steps, cues=cues, decoder=given.decoder, picture=picture, live=bool(given.live)
        )

    def message(self, request: VideoRequest, message: Any) -> Cue:
        """A prompt, or `{"prompt": ..., "cut": ...}`."""
        if not request.live:
            raise RequestError("Only a live video can be steered: start it with live=True.")
        if isinstance(message, Cue):
            return message
        given = message if isinstance(message, Mapping) else {"prompt": message}
        prompt = checked_text(given.get("prompt"), "prompt", MAX_CHARACTERS)
        if MISPLACED_CUT.match(prompt.strip()):
            raise RequestError("The prompt begins with 'cut': to start a new scene, send it as a cut instead.")
        return self._cue(0, prompt, bool(given.get("cut")))

    def _cue(self, block: int, prompt: str, cut: bool) -> Cue:
        prompt = " ".join(prompt.split())
        tokens, limit = self.parts.tokenise(prompt), self.config.text_tokens
        if len(tokens) > limit:
            raise RequestError(
                f"The prompt {prompt[:24]!r}… is too long: {len(tokens):,} tokens, and the limit is {limit}."
            )
        return Cue(block, tuple(tokens), cut, prompt)

    def steady(self, request: VideoRequest) -> VideoRequest:
        return replace(request, cues=request.cues[:1], steady=True, live=False)

    def load(self) -> None:
        self.parts.load()

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> VideoEngine:
        if device.type == "cuda" and self.config == FULL:
            has = torch.cuda.get_device_properties(device).total_memory / 1e9
            if has < MIN_GPU_GB:
                raise RunError(f"Video needs {MIN_GPU_GB} GB of GPU memory, and this GPU has {has:.0f} GB.")
        return VideoEngine(self.parts, device, dtype, store)

    def example(self) -> VideoRequest:
        return self.request("A kite over a beach.", blocks=WINDOW_BLOCKS + 1, seed=0)

    def examples(self) -> Sequence[VideoRequest]:
        """A tiny model is for tests, which would not wait for packages at every size."""
        sizes = SIZES if self.config.width >= FULL.width else ()
        return [replace(self.example(), picture=checked_size(size)) for size in sizes] or [self.example()]

    def gpu_seconds(self, request: VideoRequest, options: Options) -> float:
        """Sized for half an RTX PRO 6000, at about a third of an H100's speed."""
        height, width = request.picture or self.config.picture
        area = height * width / math.prod(FULL.picture)
        block = 0.9 if options.fp8 and (options.fusion or options.aoti) else 1.3
        block = area * (block * (0.4 + 0.6 * area) + (request.decoder == "wan"))  # attention goes by the area's square
        start, block = (15, block) if self.config == FULL else (5, 0.05)
        return start + request.max_steps * max(block, BLOCK_FRAMES / FPS * request.live)

    def join(self, chunks: Sequence[VideoChunk]) -> bytes:
        return mp4.whole(b"".join(chunk.fragment for chunk in chunks))

    def save(self, chunks: Iterable[VideoChunk], path: Path) -> None:
        mp4.save((chunk.fragment for chunk in chunks), path)

    def rates(self, steps: int, seconds: float) -> dict[str, float]:
        return {"frames_per_second": round(frames_in(steps) / seconds, 2)}
