"""Where the networks come from: random values drawn on the device, or a checkpoint."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import nn

from zerostream.weights import seeded
from zerostream.workloads.video.config import FULL, VideoConfig
from zerostream.workloads.video.decoders import Taehv, WanVae
from zerostream.workloads.video.model import Transformer, VideoNetwork

END_TOKEN = 1
UMT5_XXL = {"vocab_size": 256_384, "d_model": 4096, "d_kv": 64, "d_ff": 10_240, "num_layers": 24, "num_heads": 64}
UMT5_TINY = {"vocab_size": 512, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}


class VideoWeights(Protocol):
    config: VideoConfig
    weights: str

    def tokenise(self, prompt: str) -> list[int]: ...

    def load(self) -> None:
        """Do on the host all that can be done there."""

    def model(self, device: torch.device, dtype: torch.dtype) -> VideoNetwork: ...

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> nn.Module: ...

    def host_text_encoder(self, device: torch.device) -> nn.Module:
        """The weights that `text_encoder` would have on `device`, in host memory."""

    def decoder(self, name: str, device: torch.device, dtype: torch.dtype) -> nn.Module: ...


def empty_text_encoder(settings: dict[str, Any]) -> nn.Module:
    """UMT5's encoder stack, on the meta device. It holds the token embedding once, so nothing needs tying."""
    from transformers import UMT5Config, UMT5EncoderModel

    with torch.device("meta"):
        return UMT5EncoderModel(UMT5Config(**settings)).encoder


class SeededWeights:
    """Drawing 8.5 billion values takes minutes on a CPU and no time on a GPU, so the host holds none."""

    weights = "seeded"

    def __init__(self, config: VideoConfig) -> None:
        self.config, self.full = config, config == FULL
        self.umt5 = UMT5_XXL if self.full else UMT5_TINY

    def tokenise(self, prompt: str) -> list[int]:
        return [*seeded.encode(" ".join(prompt.split()), self.umt5["vocab_size"]), END_TOKEN]

    def load(self) -> None:
        empty_text_encoder(self.umt5)  # importing transformers takes seconds, which should not be GPU time

    def model(self, device: torch.device, dtype: torch.dtype) -> VideoNetwork:
        sets = (
            seeded.on_device(lambda: Transformer(self.config), role, device, dtype) for role in ("denoiser", "writer")
        )
        return VideoNetwork(*sets)

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return seeded.on_device(lambda: empty_text_encoder(self.umt5), "text", device, dtype)

    def host_text_encoder(self, device: torch.device) -> nn.Module:
        return seeded.on_device(lambda: empty_text_encoder(self.umt5), "text", device, torch.bfloat16, kept="cpu")

    def decoder(self, name: str, device: torch.device, dtype: torch.dtype) -> nn.Module:
        if name == "taehv":
            taehv = seeded.on_device(lambda: Taehv() if self.full else Taehv((32, 16, 8, 8)), name, device, dtype)
            # Centre the pictures on grey. Clipped pixels would always agree, and flatter the PSNR.
            weight, bias = taehv.decoder[-1].parameters()
            weight.copy_((drawn := weight.bfloat16()) - drawn.mean((2, 3), keepdim=True))
            bias.fill_(0.5)
            return taehv
        from diffusers import AutoencoderKLWan

        return seeded.on_device(lambda: WanVae(AutoencoderKLWan(base_dim=96 if self.full else 4)), name, device, dtype)
