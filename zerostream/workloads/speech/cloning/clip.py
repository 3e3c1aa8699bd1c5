"""Reading a reference recording."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from zerostream.core.errors import RequestError
from zerostream.media.recordings import FORMATS, PADDING_SECONDS, Samples, read_recording, resampled
from zerostream.workloads.speech.config import SAMPLE_RATE

__all__ = ["FORMATS", "MAX_SECONDS", "MIN_SECONDS", "PADDING_SECONDS", "SILENCE", "Samples", "read_clip", "resample"]

MIN_SECONDS, MAX_SECONDS = 1, 30
SILENCE = 10 ** (-50 / 20)


def read_clip(path: Path) -> Samples:
    """Mono at 24 kHz. A clip is taken whole or refused: cropped, it would no longer match its transcript."""
    samples = read_recording(path, SAMPLE_RATE, MAX_SECONDS)
    if len(samples) < MIN_SECONDS * SAMPLE_RATE:
        seconds = len(samples) * 100 // SAMPLE_RATE / 100
        raise RequestError(f"The recording is too short: {seconds:g} s, and at least {MIN_SECONDS} s is needed.")
    if np.ptp(samples) / 2 < SILENCE:
        raise RequestError("The recording is silent: check the microphone, or choose another file.")
    return samples


def resample(samples: Samples, rate: int) -> Samples:
    """From 24 kHz to `rate`."""
    return np.concatenate([samples[:0], *resampled([samples] * bool(len(samples)), SAMPLE_RATE, rate)])
