"""The codec's causal layers. Each carries what it needs from the past, so chunked output equals whole output.

Signals are [1, channels, time], except in the transformer, where they are [time, width].
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim.layers import rope
from optim.layers.decoder import RMSNorm
from zerostream.workloads.speech.config import CodecConfig


class Carrier(nn.Module):
    """A layer that keeps a `carried` shape of its latest input from one chunk to the next."""

    carried: tuple[int, ...]
    time_axis = -1

    def with_past(self, x: Tensor, past: Past) -> Tensor:
        held = past[self]
        joined = torch.cat((held, x), dim=self.time_axis)
        held.copy_(joined.narrow(self.time_axis, x.shape[self.time_axis], held.shape[self.time_axis]))
        return joined


Past = dict[Carrier, Tensor]


class CausalConv(Carrier):
    def __init__(self, inputs: int, outputs: int, kernel: int, dilation: int = 1, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, dilation=dilation, groups=groups)
        self.carried = (1, inputs, (kernel - 1) * dilation)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.conv(self.with_past(x, past) if self.carried[-1] else x)


class CausalUpsample(Carrier):
    """Where kernels overlap, the last input column is run again and the overhang at both ends dropped.

    Overlap-adding the outputs instead would count the bias twice.
    """

    def __init__(self, inputs: int, outputs: int, stride: int, overlap: bool) -> None:
        super().__init__()
        trim = stride if overlap else 0
        self.conv = nn.ConvTranspose1d(inputs, outputs, stride + trim, stride, padding=trim)
        self.carried = (1, inputs, int(overlap))

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.conv(self.with_past(x, past) if self.carried[-1] else x)


class Snake(nn.Module):
    """x + sin²(x · e^alpha) / e^beta. The two factors are worked out once, on loading."""

    frequency: Tensor
    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(channels))
        self.beta = nn.Parameter(torch.empty(channels))
        self.register_load_state_dict_post_hook(Snake._derive)

    def _derive(self, _: object) -> None:
        self.frequency = self.alpha.detach().exp()[:, None]
        self.gain = 1 / (self.beta.detach().exp()[:, None] + 1e-9)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return torch.addcmul(x, (x * self.frequency).sin_().square_(), self.gain)


class Chain(nn.ModuleList):
    def forward(self, x: Tensor, past: Past) -> Tensor:
        for layer in self:
            x = layer(x, past)
        return x


class ConvNeXt(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.dwconv = CausalConv(channels, channels, 7, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.pwconv1 = nn.Linear(channels, 4 * channels)
        self.pwconv2 = nn.Linear(4 * channels, channels)
        self.gamma = nn.Parameter(torch.empty(channels))

    def forward(self, x: Tensor, past: Past) -> Tensor:
        mixed = self.norm(self.dwconv(x, past).mT)
        return x + (self.gamma * self.pwconv2(F.gelu(self.pwconv1(mixed)))).mT


class ResidualUnit(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.act1, self.conv1 = Snake(channels), CausalConv(channels, channels, 7, dilation)
        self.act2, self.conv2 = Snake(channels), CausalConv(channels, channels, 1)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return x + self.conv2(self.act2(self.conv1(self.act1(x, past), past), past), past)


class WindowedLayer(Carrier):
    """A transformer layer that carries the rotated keys and the values of its window."""

    time_axis = -2

    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.carried = (2, config.heads, config.window - 1, config.head_dim)
        self.attention_norm, self.mlp_norm = RMSNorm(config.width, config.eps), RMSNorm(config.width, config.eps)
        self.qkv = nn.Linear(config.width, 3 * config.heads * config.head_dim, bias=False)
        self.out = nn.Linear(config.heads * config.head_dim, config.width, bias=False)
        self.gate_up = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)
        self.attention_scale = nn.Parameter(torch.empty(config.width))
        self.mlp_scale = nn.Parameter(torch.empty(config.width))

    def forward(self, x: Tensor, past: Past, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        qkv[:2] = rope.rotate(qkv[:2], cos, sin)
        window = self.with_past(qkv[1:], past)
        attended = F.scaled_dot_product_attention(qkv[:1], window[:1], window[1:], mask)
        x = torch.addcmul(x, self.attention_scale, self.out(attended[0].transpose(0, 1).flatten(1)))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return torch.addcmul(x, self.mlp_scale, self.down(F.silu(gate) * up))
