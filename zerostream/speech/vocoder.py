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


class Vocoder:
    def __init__(self, codec: Codec) -> None:
        self.codec, self.state = codec, CodecState(codec)
        self._decode = cache(lambda on: Graphed(codec.decode, "steady_graph", enabled=on))

    def reset(self) -> None:
        self.state.reset()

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
