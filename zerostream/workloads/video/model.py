"""The causal Wan transformer, in plain PyTorch.

A layer is two modules, with self-attention between them. Only that attention sees how full the window is, so one
compiled package for each module serves every layer, both weight sets and all four window lengths.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim.kernels.dit.reference import rotate
from optim.moved import renamed
from zerostream.workloads.video.config import CHANNELS, EPS, VideoConfig
from zerostream.workloads.video.window import Window

TIME_WIDTH = 256
SHIFT, GAIN, GATE, MLP_SHIFT, MLP_GAIN, MLP_GATE = range(6)


def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """From [heads, tokens, size] to [tokens, width]."""
    return F.scaled_dot_product_attention(q[None], keys[None], values[None])[0].transpose(0, 1).flatten(1)


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(0, 1)


def _norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, gain.shape, gain, shift, EPS)


class BeforeAttention(nn.Module):
    """Returns the queries, and puts the keys and values into the window's current slot."""

    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.q_norm, self.k_norm = nn.RMSNorm(config.width, EPS), nn.RMSNorm(config.width, EPS)

    @renamed(turns="rotary")
    def forward(self, x: Tensor, modulation: Tensor, rotary: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        heads, tokens = len(keys), len(x)
        q, k, v = self.qkv(_norm(x, modulation[GAIN], modulation[SHIFT])).chunk(3, dim=-1)
        keys[:, :tokens] = rotate(by_head(self.k_norm(k), heads), rotary)
        values[:, :tokens] = by_head(v, heads)
        return rotate(by_head(self.q_norm(q), heads), rotary).to(x.dtype)


class AfterAttention(nn.Module):
    """The attention's output, cross-attention to the prompt, and the MLP."""

    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        width = config.width
        self.out, self.cross_q, self.cross_out = (nn.Linear(width, width) for _ in range(3))
        self.cross_norm, self.cross_q_norm = nn.LayerNorm(width, EPS), nn.RMSNorm(width, EPS)
        self.up, self.down = nn.Linear(width, config.mlp_width), nn.Linear(config.mlp_width, width)

    def forward(self, x: Tensor, attended: Tensor, modulation: Tensor, text: Tensor) -> Tensor:
        x = torch.addcmul(x, self.out(attended), modulation[GATE])
        q = self.cross_q_norm(self.cross_q(self.cross_norm(x)))
        x = x + self.cross_out(attend(by_head(q, text.shape[1]), text[0], text[1]))
        inner = F.gelu(self.up(_norm(x, modulation[MLP_GAIN], modulation[MLP_SHIFT])), approximate="tanh")
        return torch.addcmul(x, self.down(inner), modulation[MLP_GATE])


class TextProjection(nn.Module):
    """One layer's keys and values for a prompt: [2, heads, tokens, size]."""

    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.kv, self.k_norm = nn.Linear(config.width, 2 * config.width), nn.RMSNorm(config.width, EPS)

    def forward(self, context: Tensor) -> Tensor:
        k, v = self.kv(context).chunk(2, dim=-1)
        return torch.stack((by_head(self.k_norm(k), self.heads), by_head(v, self.heads)))


class Layers(nn.Module):
    attend = staticmethod(attend)

    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        self.before = nn.ModuleList(BeforeAttention(config) for _ in range(config.layers))
        self.after = nn.ModuleList(AfterAttention(config) for _ in range(config.layers))

    @renamed(turns="rotary")
    def forward(
        self, x: Tensor, modulations: Tensor, rotary: Tensor, text: Tensor, window: Window, keys_only: bool
    ) -> Tensor:
        """With `keys_only`, stop once the last layer's K/V are written."""
        for index, (keys, values) in enumerate(zip(window.keys, window.values, strict=True)):
            q = self.before[index](x, modulations[index], rotary, keys, values)
            if keys_only and index == len(self.before) - 1:
                break
            attended = self.attend(q, keys[:, : window.visible], values[:, : window.visible])
            x = self.after[index](x, attended, modulations[index], text[index])
        return x


class Transformer(nn.Module):
    """One weight set. Latents are float32 [frames, channels, height, width], and `time` is 1000 sigma."""

    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patch_embedding = nn.Conv3d(CHANNELS, width, (1, 2, 2))
        self.text_embedding = nn.Sequential(
            nn.Linear(config.text_width, width), nn.GELU("tanh"), nn.Linear(width, width)
        )
        self.time_embedding = nn.Sequential(nn.Linear(TIME_WIDTH, width), nn.SiLU(), nn.Linear(width, width))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.modulation = nn.Parameter(torch.empty(config.layers, 6, width))
        self.text_projections = nn.ModuleList(TextProjection(config) for _ in range(config.layers))
        self.layers = Layers(config)
        self.head, self.head_modulation = nn.Linear(width, 4 * CHANNELS), nn.Parameter(torch.empty(1, 2, width))

    def read(self, encoded: Tensor) -> Tensor:
        """Every layer's keys and values for an encoded prompt."""
        context = self.text_embedding(encoded.to(self.modulation.dtype))
        return torch.stack([projection(context) for projection in self.text_projections])

    @renamed(turns="rotary")
    def denoise(self, latent: Tensor, time: Tensor, rotary: Tensor, text: Tensor, window: Window) -> Tensor:
        """The velocity: noise less the clean latent."""
        embedded, modulations = self._modulations(time)
        x = self.layers(self._patches(latent), modulations, rotary, text, window, False)
        shift, scale = self.head_modulation[0] + embedded
        patches = self.head(_norm(x, 1 + scale, shift)).view(*window.config.grid, 2, 2, CHANNELS)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(latent.shape).float()

    @renamed(turns="rotary")
    def write(self, latent: Tensor, rotary: Tensor, text: Tensor, window: Window) -> None:
        """The clean pass: leave a finished block's K/V in the window's current slot."""
        self.layers(self._patches(latent), self._modulations(latent.new_zeros(()))[1], rotary, text, window, True)

    def _patches(self, latent: Tensor) -> Tensor:
        weight, bias = self.patch_embedding.weight, self.patch_embedding.bias
        patches = F.pixel_unshuffle(latent.to(weight.dtype), 2).permute(0, 2, 3, 1).flatten(0, 2)
        return F.linear(patches, weight.flatten(1), bias)

    def _modulations(self, time: Tensor) -> tuple[Tensor, Tensor]:
        half = TIME_WIDTH // 2
        angles = time.double() * 10_000 ** -(torch.arange(half, dtype=torch.float64, device=time.device) / half)
        embedded = self.time_embedding(torch.cat((angles.cos(), angles.sin())).to(self.modulation.dtype)[None])
        modulations = self.modulation + self.time_projection(embedded).view(6, -1)
        modulations[:, GAIN::3] += 1
        return embedded, modulations


class VideoNetwork(nn.Module):
    """The denoiser, and the writer that runs the clean pass. They share a window.

    SGF+ trains a writer of its own, and keeps its 12 frames at adjacent positions. SGF has one weight set, and lets
    the sink fall back until the window spans 21.
    """

    def __init__(self, denoiser: Transformer, writer: Transformer | None = None) -> None:
        super().__init__()
        self.config, self.span = denoiser.config, 21 if writer is None else 12
        self.denoiser, self.writer = denoiser, writer or denoiser
