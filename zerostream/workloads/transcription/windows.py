"""The work that both paths do for one window at a time: encoding it, and aligning its tokens with it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from optim import Graphed, Options, hardware
from optim.batching.plan import upload
from zerostream.workloads.transcription.alignment import likeness, warp
from zerostream.workloads.transcription.features import WINDOW_SAMPLES, AudioWindow, LogMel
from zerostream.workloads.transcription.fused import fused_add_norm
from zerostream.workloads.transcription.model import AddNorm, Whisper, add_norm


class WindowEncoder:
    """`audio` is a window's keys and values, as `Whisper.new_audio` makes room for them."""

    def __init__(self, model: Whisper) -> None:
        self.model, self.device = model, model.decoder.table.device
        self.log_mel, self._encode = LogMel(model.bands, self.device), Graphed(self.keys_and_values)
        self._heads = {layer: torch.tensor(heads, device=self.device) for layer, heads in model.alignment_heads.items()}

    def encode(self, window: AudioWindow, audio: Tensor, options: Options) -> None:
        bounds = upload(np.array([window.frames, window.peak], np.float32), self.device)
        samples = F.pad(upload(window.samples, self.device), (0, WINDOW_SAMPLES - len(window.samples)))
        fused = options.fusion and not hardware.kernel_obstacle(self.device)  # the decoder's variant says why not
        audio.copy_(self._encode.under(options)(samples, bounds, fused_add_norm if fused else add_norm))

    def keys_and_values(self, samples: Tensor, bounds: Tensor, add_norm: AddNorm) -> Tensor:
        return self.model.encode(self.log_mel(samples, *bounds).to(self.model.decoder.table.dtype), add_norm)

    def align(self, audio: Tensor, tokens: Sequence[int], opening: int, positions: int) -> list[int]:
        """The position at which each token after the `opening` ends. It uses the original weights under any switch."""
        attention = self.model.decoder.attention(upload(np.array(tokens), self.device), audio, self._heads)
        return warp(likeness(layer[:, opening:, :positions] for layer in attention).cpu().numpy())
