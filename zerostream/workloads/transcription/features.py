"""Whisper's log-mel spectrogram, a window at a time, on whichever device has the model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from zerostream.media.recordings import Samples
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

FRAMES_PER_SECOND, WINDOW_FRAMES = 100, 3000
HOP, REACH = SAMPLE_RATE // FRAMES_PER_SECOND, 200
"""A frame is made of the samples within `REACH` of its own."""
WINDOW_SAMPLES = (WINDOW_FRAMES - 1) * HOP + 2 * REACH
RANGE = 8.0
"""Powers of ten below the recording's peak, at which the spectrogram is cut off."""


@dataclass(frozen=True, eq=False)
class AudioWindow:
    """What the encoder hears at once."""

    samples: Samples = field(repr=False)
    """Up to `WINDOW_SAMPLES` of them, from `REACH` before its start. Silence follows."""
    frames: int = WINDOW_FRAMES
    """Features after so many are zero, as transformers has them past the end of a long recording."""
    peak: float = -np.inf


class LogMel:
    def __init__(self, bands: int, device: torch.device) -> None:
        from transformers.audio_utils import mel_filter_bank

        filters = mel_filter_bank(REACH + 1, bands, 0.0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        # As a product, the transform needs no cuFFT, which a cold worker would have to load and plan.
        basis = torch.fft.rfft(torch.hann_window(2 * REACH, dtype=torch.float64).diag())
        self.basis = torch.cat([basis.real, basis.imag], 1).to(device, torch.float32)
        self.filters = torch.from_numpy(filters).repeat(2, 1).to(device, torch.float32)

    def __call__(self, samples: Tensor, frames: Tensor, peak: Tensor) -> Tensor:
        """The features [bands, WINDOW_FRAMES], from the fields of an `AudioWindow`."""
        levels = self.levels(samples)
        inside = torch.arange(WINDOW_FRAMES, device=samples.device)[:, None] < frames
        floor = torch.maximum(levels.masked_fill(~inside, -torch.inf).amax(), peak) - RANGE
        return ((torch.maximum(levels, floor) + 4) / 4 * inside).T

    def levels(self, samples: Tensor) -> Tensor:
        return ((samples.unfold(0, 2 * REACH, HOP) @ self.basis).square() @ self.filters).clamp_min(1e-10).log10()

    def peak(self, blocks: Iterable[Samples]) -> float:
        held, peak = np.zeros(REACH, np.float32), -np.inf
        for block in blocks:
            if len(held := np.concatenate([held, block])) >= 2 * REACH:
                levels = self.levels(torch.from_numpy(held))
                held, peak = held[len(levels) * HOP :], max(peak, float(levels.max()))
        return peak
