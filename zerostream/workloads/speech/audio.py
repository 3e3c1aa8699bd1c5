"""Audio on the host: chunks, 16-bit samples and WAV."""

from __future__ import annotations

import io
import wave
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zerostream.core.events import Chunk
from zerostream.workloads.speech.config import SAMPLE_RATE


@dataclass(frozen=True)
class AudioChunk(Chunk):
    samples: NDArray[np.float32]
    """Mono at 24 kHz, within ±1."""
    codes: NDArray[np.int64]
    """[frames, 16]"""
    status: str | None = None
    """How far a text of several segments has come."""
    cut: bool = False
    """The frame limit fell here, before the text was finished."""
    seeded: bool = False
    """Random weights made it, so it is noise."""
    segment: int = 1
    words: str = ""
    """The segment that the chunk ends in, and its text."""

    def pcm(self) -> bytes:
        """Little-endian 16-bit samples."""
        return np.rint(self.samples * 32767).astype("<i2").tobytes()


def wav(chunks: Iterable[AudioChunk]) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(b"".join(chunk.pcm() for chunk in chunks))
    return content.getvalue()
