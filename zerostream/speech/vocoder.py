"""The codec on the device: frames of codes in, chunks of audio out."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from optim import Graphed, Options
from zerostream.errors import RunError
from zerostream.readback import Readback
from zerostream.speech.audio import AudioChunk
from zerostream.speech.codec import Codec, CodecState
from zerostream.speech.config import CODEBOOKS, FRAME_SAMPLES

WAVE_MEMORY = 16
"""Frames. The convolutions after the transformer reach back less than 11."""
PRIMING_FRAMES = (128, 64, 32, 16, 8, 4, 2, 1)
"""A reference of any length is a sum of these, so a handful of graphs serves every voice."""


class Vocoder:
    def __init__(self, codec: Codec) -> None:
        self.codec, self.state = codec, CodecState(codec)
        self._decode = cache(lambda on: Graphed(codec.decode, "steady_graph", enabled=on))
        self._latents = Graphed(codec.latents, "steady_graph")

    def reset(self) -> None:
        self.state.reset()

    def prime(self, codes: Tensor, options: Options) -> None:
        """Take in a reference [F, 16] without its sound, so that the next frames are decoded as its sequel."""
        early, late = codes[:-WAVE_MEMORY], codes[-WAVE_MEMORY:]
        latents = self._latents if options.steady_graph else self.codec.latents
        for part, feed in ((early, latents), (late, self._decode(options.steady_graph))):
            for size in PRIMING_FRAMES:
                while len(part) >= size:
                    feed(part[:size], self.state)
                    part = part[size:]

    def sound(self, frames: list[Tensor], size: int, options: Options) -> AudioChunk:
        """A short last chunk is padded, so that it needs no graph of its own. The codec is causal, so this is exact."""
        codes = torch.stack(frames + frames[-1:] * (size - len(frames)))
        drawn = Readback(codes[: len(frames)])
        decoded = self._decode(options.steady_graph)(codes, self.state)
        samples = Readback(decoded[: len(frames) * FRAME_SAMPLES]).wait().numpy()
        tokens = np.reshape(drawn.tokens(), (-1, CODEBOOKS))
        if not np.isfinite(samples).all():
            raise RunError("The audio is not finite: the codec's weights are damaged, or its values overflowed.")
        return AudioChunk(len(frames), samples.clip(-1, 1), tokens)
