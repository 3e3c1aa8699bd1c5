"""From latents to pictures, one block at a time. The caller holds the state, so an empty one starts a new scene."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from zerostream.workloads.video.config import CHANNELS, MISSING_FRAMES

State = dict[Any, Any]
"""What a decoder carries from one block to the next. It starts empty."""


def _conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


class Memory(nn.Module):
    """A residual block that also sees the previous frame's input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        relu = nn.ReLU(inplace=True)
        self.conv = nn.Sequential(_conv(2 * width, width), relu, _conv(width, width), relu, _conv(width, width))

    def forward(self, x: Tensor, state: State) -> Tensor:
        width = x.shape[1]
        both = torch.empty(
            len(x), 2 * width, *x.shape[2:], dtype=x.dtype, device=x.device, memory_format=torch.channels_last
        )
        both[:, :width], both[1:, width:], both[:1, width:] = x, x[:-1], state.get(self, 0)
        state[self] = x[-1:].clone()
        return self.mix(both, x)

    def mix(self, both: Tensor, x: Tensor) -> Tensor:
        return self.conv(both).add_(x).relu_()


class Grow(nn.Module):
    """Makes `frames` frames from each, at twice the size."""

    def __init__(self, width: int, frames: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width * frames, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # A 1x1 convolution commutes with repeating pixels, and has a quarter of the work to do before it.
        doubled = self.frames(x)[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1)
        return doubled.reshape(-1, 2 * x.shape[2], 2 * x.shape[3], x.shape[1]).permute(0, 3, 1, 2)

    def frames(self, x: Tensor) -> Tensor:
        """[frames in, frames from each, height, width, channels]."""
        return self.conv(x).unflatten(1, (-1, x.shape[1])).permute(0, 1, 3, 4, 2)


class Taehv(nn.Module):
    """The decoder of madebyollin's taew2_1. It takes the model's latents as they are."""

    def __init__(self, widths: tuple[int, int, int, int] = (256, 128, 64, 64)) -> None:
        super().__init__()
        # The identities keep the checkpoint's numbering: its clamp and upsampling are in `forward` and `Grow`.
        layers: list[nn.Module] = [nn.Identity(), _conv(CHANNELS, widths[0]), nn.ReLU(inplace=True)]
        for width, following, frames in zip(widths, widths[1:], (1, 2, 2), strict=False):
            layers += [*(Memory(width) for _ in range(3)), nn.Identity(), Grow(width, frames)]
            layers.append(_conv(width, following, bias=False))
        self.decoder = nn.ModuleList([*layers, nn.ReLU(inplace=True), _conv(widths[-1], 3)])

    def forward(self, latent: Tensor, state: State) -> Tensor:
        """Pictures [frames, 3, height, width], about 0 to 1."""
        dropped = 0 if state else MISSING_FRAMES
        x = (3 * torch.tanh(latent / 3)).to(next(self.parameters()).dtype, memory_format=torch.channels_last)
        for layer in self.decoder:
            x = layer(x, state) if isinstance(layer, Memory) else layer(x)
        return x[dropped:]


class WanVae(nn.Module):
    """Streams diffusers' `AutoencoderKLWan`, whose own `decode` forgets the past at every call."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.post_quant_conv, self.decoder = vae.post_quant_conv, vae.decoder
        self.mean, self.std = vae.config.latents_mean, vae.config.latents_std

    def forward(self, latent: Tensor, state: State) -> Tensor:
        if first := not state:
            state["cache"] = defaultdict(lambda: None)
            state["statistics"] = latent.new_tensor([self.mean, self.std])[..., None, None]
        mean, std = state["statistics"]
        x = self.post_quant_conv((latent * std + mean).transpose(0, 1)[None].to(self.post_quant_conv.weight.dtype))
        pictures = [
            self.decoder(frame, feat_cache=state["cache"], feat_idx=[0], first_chunk=first and not index)
            for index, frame in enumerate(x.split(1, dim=2))
        ]
        return torch.cat(pictures, 2)[0].transpose(0, 1).float() / 2 + 0.5


def as_bytes(pictures: Tensor) -> Tensor:
    """RGB [frames, height, width, 3]."""
    return pictures.permute(0, 2, 3, 1).float().mul(255).round_().clamp_(0, 255).to(torch.uint8).contiguous()
