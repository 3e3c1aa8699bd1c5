"""The codec on the device: frames of codes in, chunks of audio out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optim import Graphed, Options, Variants, hardware
from optim.measure import tally
from zerostream.core.errors import RunError
from zerostream.workloads.readback import Readback
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.codec import Codec, CodecState
from zerostream.workloads.speech.config import CODEBOOKS, FRAME_SAMPLES
from zerostream.workloads.speech.fused_codec import FusedState, codec_variants

WAVE_MEMORY = 16
"""Frames. The convolutions after the transformer reach back less than 11."""
PRIMING_FRAMES = (128, 64, 32, 16, 8, 4, 2, 1)
"""A reference of any length is a sum of these, so a handful of graphs serves every voice."""


class Vocoder:
    """A stream keeps to one setting of `fusion`, as each form of the codec has its own state."""

    def __init__(self, codec: Codec, variants: Variants[Any] | None = None) -> None:
        self.codec, self.state = codec, CodecState(codec)
        self._variants = variants or codec_variants(codec)
        self._states: dict[nn.Module, CodecState | FusedState] = {codec: self.state}
        self._graphed = cache(lambda step, on: Graphed(step, "steady_graph", enabled=on))
        self._stream = torch.cuda.Stream(codec.sums.device) if codec.sums.is_cuda else None

    def reset(self) -> None:
        if self._stream is not None:  # a cancelled request may have left a chunk there
            self._stream.synchronize()
        for state in self._states.values():
            state.reset()

    def prime(self, codes: Tensor, options: Options) -> None:
        """Take in a reference [F, 16] without its sound, so that the next frames are decoded as its sequel."""
        early, late = codes[:-WAVE_MEMORY], codes[-WAVE_MEMORY:]
        codec, state = self._form(options)
        for part, feed in ((early, codec.latents), (late, codec.decode)):
            for size in PRIMING_FRAMES:
                while len(part) >= size:
                    self._graphed(feed, options.steady_graph)(part[:size], state)
                    part = part[size:]

    def overlaps(self, options: Options) -> bool:
        """Whether chunks are decoded on a second stream, beside the next frames.

        That pays only once graphs have freed the host. The plain codec never is: its graphs share cuBLAS's
        workspace with the talker's.
        """
        graphs = self._stream is not None and options.steady_graph and options.predictor_graph
        return graphs and self._form(options)[0] is not self.codec

    def sound(self, frames: list[Tensor], size: int, options: Options) -> AudioChunk:
        return self.begin(frames, size, options)()

    def begin(self, frames: list[Tensor], size: int, options: Options, **labels: Any) -> Callable[[], AudioChunk]:
        """Queue the decoding of a chunk. The function returned waits for it.

        A short last chunk is padded, so that it needs no graph of its own. The codec is causal, so this is exact.
        """
        codec, state = self._form(options)
        codes, stream = torch.stack(frames + frames[-1:] * (size - len(frames))), None
        if self._stream is not None and self.overlaps(options):
            stream = self._stream
            stream.wait_stream(torch.cuda.current_stream())
            codes.record_stream(stream)
        with torch.cuda.stream(stream) if stream else nullcontext():
            decoded = self._graphed(codec.decode, options.steady_graph)(codes, state)
            heard, drawn = Readback(decoded[: len(frames) * FRAME_SAMPLES]), Readback(codes[: len(frames)])

        def finish() -> AudioChunk:
            tokens, samples = np.reshape(drawn.tokens(), (-1, CODEBOOKS)), heard.wait().numpy()
            if not np.isfinite(samples).all():
                raise RunError("The audio is not finite: the codec's weights are damaged, or its values overflowed.")
            return AudioChunk(len(frames), samples.clip(-1, 1), tokens, **labels)

        return finish

    def _form(self, options: Options) -> tuple[Any, CodecState | FusedState]:
        if options.fusion and (reason := hardware.tf32_obstacle(self.codec.sums.device)):
            tally.skip("the fused codec", reason)
            return self.codec, self.state
        codec = self._variants[Options(fusion=options.fusion)]
        if codec not in self._states:
            self._states[codec] = FusedState(codec)
        return codec, self._states[codec]
