"""The codec decoder: 16 codes a frame in, exactly 1,920 samples a frame out, with no look-ahead."""

from __future__ import annotations

import re

import torch
from torch import Tensor, nn

from optim.layers import rope
from optim.layers.decoder import LAYER_SOURCES, RMSNorm
from zerostream.weights.checkpoints import Layout
from zerostream.workloads.speech.codec.layers import (
    Carrier,
    CausalConv,
    CausalUpsample,
    Chain,
    ConvNeXt,
    ResidualUnit,
    Snake,
    WindowedLayer,
)
from zerostream.workloads.speech.config import CODEBOOKS, CodecConfig

UNUSED_TENSORS = r"encoder\..*|decoder\.quantizer\.rvq_(first|rest)\.input_proj\.weight"

_LAYER_SOURCES = {
    **LAYER_SOURCES,
    "attention_scale": ["self_attn_layer_scale.scale"],
    "mlp_scale": ["mlp_layer_scale.scale"],
}
_CODEBOOKS = ["rvq_first.vq.layers.0", *(f"rvq_rest.vq.layers.{index}" for index in range(CODEBOOKS - 1))]
_RENAMES = (
    (r"^(first|rest)_projection", r"quantizer.rvq_\1.output_proj"),
    (r"^(input_proj|output_proj|norm)", r"pre_transformer.\1"),
    (r"^wave\.(\d+)\.(\d+)", r"decoder.\1.block.\2"),
    (r"^wave", "decoder"),
)


class CodecState:
    """One stream's past. Its tensors never move, so a CUDA graph can hold them."""

    def __init__(self, codec: Codec) -> None:
        like, config = codec.sums, codec.config
        self.past = {layer: like.new_zeros(layer.carried) for layer in codec.modules() if isinstance(layer, Carrier)}
        self.frame = torch.zeros(1, dtype=torch.int64, device=like.device)
        self.speeds = rope.frequencies(config.head_dim, config.rope_theta).to(like.device)

    def reset(self) -> None:
        torch._foreach_zero_(list(self.past.values()))
        self.frame.zero_()


class Codec(nn.Module):
    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.config = config
        latent, channels = config.latent_width, config.wave_width
        # The 16 codebooks end to end. An entry is its sum over its usage.
        self.sums = nn.Parameter(torch.empty(CODEBOOKS * config.codebook_size, config.code_width // 2))
        self.usage = nn.Parameter(torch.empty(CODEBOOKS * config.codebook_size))
        self.first_projection = nn.Conv1d(config.code_width // 2, config.code_width, 1, bias=False)
        self.rest_projection = nn.Conv1d(config.code_width // 2, config.code_width, 1, bias=False)
        self.pre_conv = CausalConv(config.code_width, latent, 3)

        self.input_proj = nn.Linear(latent, config.width)
        self.layers = nn.ModuleList(WindowedLayer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.eps)
        self.output_proj = nn.Linear(config.width, latent)

        self.upsample = Chain(
            Chain([CausalUpsample(latent, latent, stride, overlap=False), ConvNeXt(latent)])
            for stride in config.latent_strides
        )
        self.wave = Chain([CausalConv(latent, channels, 7)])
        for stride in config.wave_strides:
            widen = [Snake(channels), CausalUpsample(channels, channels // 2, stride, overlap=True)]
            channels //= 2
            self.wave.append(Chain([*widen, *(ResidualUnit(channels, dilation) for dilation in (1, 3, 9))]))
        self.wave.extend([Snake(channels), CausalConv(channels, 1, 7)])

    def decode(self, codes: Tensor, state: CodecState) -> Tensor:
        """The next samples of a stream, from `codes` [F, 16]. They are not yet clamped, so an overflow shows."""
        return self.wave(self.upsample(self.latents(codes, state), state.past), state.past).flatten()

    def latents(self, codes: Tensor, state: CodecState) -> Tensor:
        """The cheap first half of `decode`, which holds all of the codec's long memory: [1, latent width, F]."""
        rows = codes + torch.arange(0, len(self.usage), self.config.codebook_size, device=codes.device)
        vectors = (self.sums[rows] / self.usage[rows].clamp_min(1e-5)[..., None]).permute(1, 2, 0)
        x = self.first_projection(vectors[:1]) + self.rest_projection(vectors[1:].sum(dim=0, keepdim=True))
        return self._attend(self.pre_conv(x, state.past)[0].T, state).T[None]

    def _attend(self, x: Tensor, state: CodecState) -> Tensor:
        window, frames = self.config.window, len(x)
        seen = state.frame + torch.arange(1 - window, frames, device=x.device)
        now = seen[-frames:]
        age = now[:, None] - seen
        mask = torch.where((seen >= 0) & (age >= 0) & (age < window), 0.0, -torch.inf).to(x.dtype)
        cos, sin = rope.angles(now, state.speeds, x.dtype)
        state.frame += frames
        x = self.input_proj(x)
        for layer in self.layers:
            x = layer(x, state.past, cos, sin, mask)
        return self.output_proj(self.norm(x))

    def checkpoint_layout(self) -> Layout:
        layout: Layout = {}
        for name, tensor in self.state_dict().items():
            sources = _published_names(name)
            layout[name] = {f"decoder.{source}": (len(tensor) // len(sources), *tensor.shape[1:]) for source in sources}
        return layout


def _published_names(name: str) -> list[str]:
    if leaf := {"sums": "embedding_sum", "usage": "cluster_usage"}.get(name):
        return [f"quantizer.{codebook}._codebook.{leaf}" for codebook in _CODEBOOKS]
    if match := re.fullmatch(r"(layers\.\d+)\.(\w+)(.*)", name):
        return [f"pre_transformer.{match[1]}.{source}{match[3]}" for source in _LAYER_SOURCES[match[2]]]
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return [name]
