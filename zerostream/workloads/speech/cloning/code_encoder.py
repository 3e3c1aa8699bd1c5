"""The codec's encoder, which is Mimi's: samples in, 16 codes a frame out.

transformers has this network too, but its tensor names and its attention window change between releases.
"""

from __future__ import annotations

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim.layers import rope
from zerostream.weights.checkpoints import Layout, renamed
from zerostream.workloads.speech.config import CODEBOOKS, CodeEncoderConfig

UNUSED_TENSORS = r"decoder\..*|encoder\.quantizer\..*\.(initialized|output_proj\.weight|layers\.(1[5-9]|[23]\d)\..*)"
"""Of its 32 codebooks, speech uses the first 16."""

_RENAMES = (
    (r"^convs", "encoder.layers"),
    (r"^layers", "encoder_transformer.layers"),
    (r"\.(\w_proj)\.", r".self_attn.\1."),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"_layer_scale$", "_layer_scale.scale"),
    (r"^(semantic|acoustic)", r"quantizer.\1_residual_vector_quantizer"),
    (r"(embed_sum|cluster_usage)\.(\d+)", r"layers.\2.codebook.\1"),
)


class Conv(nn.Module):
    """Causal, and padded on the right to a whole stride."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, plain: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, bias=plain)
        self.overlap, self.stride, self.mode = kernel - stride, stride, "constant" if plain else "replicate"

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (self.overlap, -x.shape[-1] % self.stride), self.mode))


class ResidualConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.ELU(), Conv(width, width // 2, 3), nn.ELU(), Conv(width // 2, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class EncoderLayer(nn.Module):
    """It attends to all the past, as the official package does, although the config names a window."""

    def __init__(self, config: CodeEncoderConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.fc1 = nn.Linear(width, config.intermediate_size, bias=False)
        self.fc2 = nn.Linear(config.intermediate_size, width, bias=False)
        self.self_attn_layer_scale, self.mlp_layer_scale = (nn.Parameter(torch.empty(width)) for _ in range(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.input_layernorm(x)
        query, key, value = (
            linear(normed).view(len(x), self.heads, -1).transpose(0, 1)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = rope.rotate(query, cos, sin), rope.rotate(key, cos, sin)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.self_attn_layer_scale * self.o_proj(attended.transpose(0, 1).flatten(1))
        return x + self.mlp_layer_scale * self.fc2(F.gelu(self.fc1(self.post_attention_layernorm(x))))


class Quantiser(nn.Module):
    """Each codebook takes what the ones before it left over."""

    def __init__(self, config: CodeEncoderConfig, count: int) -> None:
        super().__init__()
        self.input_proj = nn.Conv1d(config.hidden_size, config.codebook_dim, 1, bias=False)
        self.embed_sum = nn.ParameterList(torch.empty(config.codebook_size, config.codebook_dim) for _ in range(count))
        self.cluster_usage = nn.ParameterList(torch.empty(config.codebook_size) for _ in range(count))

    def forward(self, x: Tensor) -> list[Tensor]:
        left, codes = self.input_proj(x)[0].T, []
        for sums, usage in zip(self.embed_sum, self.cluster_usage, strict=True):
            entries = sums / usage.clamp_min(1e-5)[:, None]
            codes.append(torch.cdist(left, entries).argmin(dim=-1))
            left = left - entries[codes[-1]]
        return codes


class CodeEncoder(nn.Module):
    def __init__(self, config: CodeEncoderConfig) -> None:
        super().__init__()
        self.config, channels, width = config, config.num_filters, config.hidden_size
        self.convs = nn.Sequential(Conv(1, channels, 7))
        for stride in reversed(config.upsampling_ratios):
            self.convs += nn.Sequential(
                ResidualConv(channels), nn.ELU(), Conv(channels, 2 * channels, 2 * stride, stride)
            )
            channels *= 2
        self.convs += nn.Sequential(nn.ELU(), Conv(channels, width, 3))
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_hidden_layers))
        self.downsample = Conv(width, width, 4, 2, plain=False)
        self.semantic, self.acoustic = Quantiser(config, 1), Quantiser(config, CODEBOOKS - 1)

    def forward(self, samples: Tensor) -> Tensor:
        """From mono samples at 24 kHz, codes [F, 16]. A last part of a frame counts as a frame."""
        x = self.convs(samples[None, None])[0].T
        speeds = rope.frequencies(self.config.hidden_size // self.config.num_attention_heads, self.config.rope_theta)
        cos, sin = rope.angles(torch.arange(len(x)), speeds, x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        x = self.downsample(x.T[None])
        return torch.stack(self.semantic(x) + self.acoustic(x), dim=1)

    def checkpoint_layout(self) -> Layout:
        def published(name: str) -> str:
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            return f"encoder.{name}"

        return renamed(self, published)
