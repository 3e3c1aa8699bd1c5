"""The speaker encoder: an ECAPA-TDNN with no batch norm. Attributes have the published tensors' names."""

from __future__ import annotations

from collections import OrderedDict
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerostream.weights.checkpoints import Layout, renamed
from zerostream.workloads.speech.config import SAMPLE_RATE, SpeakerEncoderConfig

MELS, WINDOW, HOP = 128, 1024, 256
SPLITS = 8


@cache
def _mel_filters() -> Tensor:
    from transformers.audio_utils import mel_filter_bank

    bank = mel_filter_bank(WINDOW // 2 + 1, MELS, 0, SAMPLE_RATE / 2, SAMPLE_RATE, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(bank.T).float()


def log_mels(samples: Tensor) -> Tensor:
    """[1, MELS, time]"""
    padded = F.pad(samples[None], [(WINDOW - HOP) // 2] * 2, mode="reflect")
    spectrum = torch.stft(padded, WINDOW, HOP, window=torch.hann_window(WINDOW), center=False, return_complex=True)
    return (_mel_filters() @ (spectrum.abs().square() + 1e-9).sqrt()).clamp_min(1e-5).log()


def _delay(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Module:
    conv = nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding="same", padding_mode="reflect")
    return nn.Sequential(OrderedDict(conv=conv, relu=nn.ReLU()))


class Res2Block(nn.Module):
    """Res2Net, then squeeze and excitation, around a residual."""

    def __init__(self, width: int, squeezed: int, dilation: int) -> None:
        super().__init__()
        self.tdnn1, self.tdnn2 = _delay(width, width), _delay(width, width)
        self.splits = nn.ModuleList(_delay(width // SPLITS, width // SPLITS, 3, dilation) for _ in range(SPLITS - 1))
        self.se_block = nn.ModuleDict({"conv1": nn.Conv1d(width, squeezed, 1), "conv2": nn.Conv1d(squeezed, width, 1)})

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.tdnn1(x).chunk(SPLITS, dim=1))
        for index, layer in enumerate(self.splits, 1):
            parts[index] = layer(parts[index] + parts[index - 1] if index > 1 else parts[index])
        y = self.tdnn2(torch.cat(parts, dim=1))
        squeezed = self.se_block["conv1"](y.mean(dim=-1, keepdim=True)).relu()
        return x + y * self.se_block["conv2"](squeezed).sigmoid()


class SpeakerEncoder(nn.Module):
    def __init__(self, config: SpeakerEncoderConfig) -> None:
        super().__init__()
        width, joined, inner = config.enc_channels[0], config.enc_channels[-1], config.enc_attention_channels
        blocks = (Res2Block(width, config.enc_se_channels, dilation) for dilation in (2, 3, 4))
        self.blocks = nn.ModuleList([_delay(MELS, width, 5), *blocks])
        self.mfa = _delay(joined, joined)
        self.asp = nn.Sequential(
            OrderedDict(tdnn=_delay(3 * joined, inner), tanh=nn.Tanh(), conv=nn.Conv1d(inner, joined, 1))
        )
        self.fc = nn.Conv1d(2 * joined, config.enc_dim, 1)

    def forward(self, samples: Tensor) -> Tensor:
        """From mono samples at 24 kHz, the speaker's row of the prompt [H]."""
        stages = [log_mels(samples)]
        for block in self.blocks:
            stages.append(block(stages[-1]))
        x = self.mfa(torch.cat(stages[2:], dim=1))
        overall = _mean_and_deviation(x, 1 / x.shape[-1]).expand(-1, -1, x.shape[-1])
        attention = self.asp(torch.cat((x, overall), dim=1)).softmax(dim=-1)
        return self.fc(_mean_and_deviation(x, attention)).flatten()

    def checkpoint_layout(self) -> Layout:
        return renamed(self, lambda name: "speaker_encoder." + name.replace("splits", "res2net_block.blocks"))


def _mean_and_deviation(x: Tensor, weights: Tensor | float) -> Tensor:
    mean = (weights * x).sum(dim=-1, keepdim=True)
    variance = (weights * (x - mean).square()).sum(dim=-1, keepdim=True)
    return torch.cat((mean, variance.clamp_min(1e-12).sqrt()), dim=1)
