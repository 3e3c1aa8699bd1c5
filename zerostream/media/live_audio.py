"""Audio that arrives while it is spoken, as the raw bytes of a microphone or a telephone."""

from __future__ import annotations

from typing import Any

import numpy as np

from zerostream.media.encoders import FORMATS
from zerostream.media.recordings import Samples


class LiveDecoder:
    """From mono `pcm` (16-bit), `ulaw` or `alaw` at the rate `given` to floats at `rate`. A piece may end anywhere."""

    def __init__(self, format: str, given: int, rate: int) -> None:
        import av

        self.format, self.given, self._width, self._held = format, given, 2 if format == "pcm" else 1, b""
        decoder: Any = av.CodecContext.create(FORMATS[format].codec, "r")
        self._decoder, decoder.sample_rate, decoder.layout = decoder, given, "mono"
        self._resampler, self._packet = av.AudioResampler("flt", "mono", rate), av.Packet

    def add(self, audio: bytes) -> Samples:
        audio, whole = self._held + audio, (len(self._held) + len(audio)) // self._width * self._width
        self._held = audio[whole:]
        frames = self._decoder.decode(self._packet(audio[:whole])) if whole else []
        parts = (part for frame in frames for part in self._resampler.resample(frame))
        return np.frombuffer(b"".join(bytes(part.planes[0])[: 4 * part.samples] for part in parts), np.float32)
