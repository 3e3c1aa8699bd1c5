"""Video as the front ends and the service see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

import torch

from optim import Options, Store
from zerostream.core.errors import RequestError, RunError
from zerostream.core.parameters import request_method
from zerostream.core.requests import checked_seed, checked_text
from zerostream.core.workload import Workload
from zerostream.workloads.video import mp4
from zerostream.workloads.video.config import BLOCK_FRAMES, FPS, FULL, SEEDED, SIGMAS, WINDOW_BLOCKS, frames_in
from zerostream.workloads.video.engine import SLOTS, VideoChunk, VideoEngine
from zerostream.workloads.video.loader import SGF_PLUS, CheckpointWeights
from zerostream.workloads.video.parameters import VideoParameters
from zerostream.workloads.video.request import (
    MAX_CHARACTERS,
    Cue,
    VideoRequest,
    checked_blocks,
    checked_timeline,
)
from zerostream.workloads.video.weights import SeededWeights, VideoWeights

DEFAULT_MODEL = SGF_PLUS
MIN_GPU_GB = 24
"""What the full-size model needs with every switch off."""


class Video(Workload):
    """Creating one downloads nothing."""

    name = "video"
    step_name = "block"
    parameters, slots = VideoParameters, SLOTS
    step_seconds = BLOCK_FRAMES / FPS
    fidelity_steps = 1
    step_functions = (*["denoise"] * len(SIGMAS), "write")
    inapplicable = MappingProxyType({"predictor_graph": "does not apply: only speech has a codebook predictor"})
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
        cues = tuple(Cue(block, self._tokens(text), cut) for block, text, cut in changes)
        return VideoRequest(seed=seed, max_steps=steps, cues=cues, decoder=given.decoder)

    def _tokens(self, prompt: str) -> tuple[int, ...]:
        tokens, limit = self.parts.tokenise(prompt), self.config.text_tokens
        if len(tokens) > limit:
            raise RequestError(
                f"The prompt {prompt[:24]!r}… is too long: {len(tokens):,} tokens, and the limit is {limit}."
            )
        return tuple(tokens)

    def steady(self, request: VideoRequest) -> VideoRequest:
        return replace(request, cues=request.cues[:1], steady=True)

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

    def gpu_seconds(self, request: VideoRequest, options: Options) -> float:
        """Sized for half an RTX PRO 6000, at about a third of an H100's speed."""
        block = (0.9 if options.fp8 and (options.fusion or options.aoti) else 1.3) + (request.decoder == "wan")
        return 15 + request.max_steps * block if self.config == FULL else 5 + request.max_steps * 0.05

    def join(self, chunks: Sequence[VideoChunk]) -> bytes:
        return mp4.whole(b"".join(chunk.fragment for chunk in chunks))

    def rates(self, steps: int, seconds: float) -> dict[str, float]:
        return {"frames_per_second": round(frames_in(steps) / seconds, 2)}
