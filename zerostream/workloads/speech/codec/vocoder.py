"""The codec on the device: frames of codes in, chunks of audio out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optim import Graphed, Options, Variants, hardware
from optim.cache import Cache
from optim.measure import tally
from zerostream.core.errors import RunError
from zerostream.workloads.readback import Readback
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.codec.fused import FusedState, codec_variants
from zerostream.workloads.speech.codec.model import Codec, CodecState
from zerostream.workloads.speech.config import CODEBOOKS, FRAME_SAMPLES
from zerostream.workloads.workspace import Workspace

WAVE_MEMORY = 16
"""Frames. The convolutions after the transformer reach back less than 11."""
PRIMING_FRAMES = (128, 64, 32, 16, 8, 4, 2, 1)
"""A reference of any length is a sum of these, so a handful of graphs serves every voice."""


class _Form:
    """The plain or the fused codec, with its state and its graphs."""

    def __init__(self, codec: Any, state: CodecState | FusedState) -> None:
        self.codec, self.state = codec, state
        past = state.past.values() if isinstance(state, CodecState) else [state.held]
        self.workspace = Workspace(*past, state.frame, reset=state.reset)
        self.latents, self.decode = Graphed(codec.latents, "steady_graph"), Graphed(codec.decode, "steady_graph")


class Vocoder:
    """Streams take turns in it, each under its own `owner`. One keeps to its setting of `fusion`."""

    def __init__(self, codec: Codec, variants: Variants[Any] | None = None) -> None:
        self.codec, self.state = codec, CodecState(codec)
        self._variants = variants or codec_variants(codec)
        self._plain, self._fused = _Form(codec, self.state), Cache[nn.Module, _Form]("transform")
        self._stream = torch.cuda.Stream(codec.sums.device) if codec.sums.is_cuda else None

    def reset(self, owner: object = ...) -> None:
        """Forget a stream."""
        for form in (self._plain, *self._fused.values()):
            form.workspace.release(owner)

    def prime(self, codes: Tensor, options: Options, owner: object = ...) -> None:
        """Take in a reference [F, 16] without its sound, so that the next frames are decoded as its sequel."""
        early, late = codes[:-WAVE_MEMORY], codes[-WAVE_MEMORY:]
        form = self._take(options, owner)
        for part, feed in ((early, form.latents), (late, form.decode)):
            for size in PRIMING_FRAMES:
                while len(part) >= size:
                    feed.under(options)(part[:size], form.state)
                    part = part[size:]

    def overlaps(self, options: Options) -> bool:
        """Whether chunks are decoded on a second stream, beside the next frames.

        That pays only once graphs have freed the host. The plain codec never is: its graphs share cuBLAS's
        workspace with the talker's.
        """
        graphs = self._stream is not None and options.steady_graph and options.predictor_graph
        return graphs and self._form(options) is not self._plain

    def sound(self, frames: list[Tensor], size: int, options: Options) -> AudioChunk:
        return self.begin(frames, size, options)()

    def begin(
        self, frames: list[Tensor], size: int, options: Options, owner: object = ..., **labels: Any
    ) -> Callable[[], AudioChunk]:
        """Queue the decoding of a chunk. The function returned waits for it.

        A short last chunk is padded, so that it needs no graph of its own. The codec is causal, so this is exact.
        """
        form = self._take(options, owner)
        codes, stream = torch.stack(frames + frames[-1:] * (size - len(frames))), None
        if self._stream is not None and self.overlaps(options):
            stream = self._stream
            stream.wait_stream(torch.cuda.current_stream())
            codes.record_stream(stream)
        with torch.cuda.stream(stream) if stream else nullcontext():
            decoded = form.decode.under(options)(codes, form.state)
            heard, drawn = Readback(decoded[: len(frames) * FRAME_SAMPLES]), Readback(codes[: len(frames)])

        def finish() -> AudioChunk:
            tokens, samples = np.reshape(drawn.tokens(), (-1, CODEBOOKS)), heard.wait().numpy()
            if not np.isfinite(samples).all():
                raise RunError("The audio is not finite: the codec's weights are damaged, or its values overflowed.")
            return AudioChunk(len(frames), samples.clip(-1, 1), tokens, **labels)

        return finish

    def _take(self, options: Options, owner: object) -> _Form:
        form = self._form(options)
        if self._stream is not None and not form.workspace.holds(owner):  # the last owner's chunk may still be there
            torch.cuda.current_stream().wait_stream(self._stream)
        form.workspace.take(owner)
        return form

    def _form(self, options: Options) -> _Form:
        if options.fusion and (reason := hardware.tf32_obstacle(self.codec.sums.device)):
            tally.skip("the fused codec", reason)
            return self._plain
        codec = self._variants[Options(fusion=options.fusion)]
        return self._plain if codec is self.codec else self._fused.get(codec, lambda: _Form(codec, FusedState(codec)))
