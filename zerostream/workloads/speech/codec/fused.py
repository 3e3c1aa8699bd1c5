"""The codec under `fusion`: each convolution or linear is one kernel, with all that lies around it folded in.

Signals are [time, channels]. Norm weights and layer scales go into the weights beside them, an activation ends the
kernel before it, and an upsampling is an ordinary convolution that makes several rows at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from optim import Variants, hardware, kernels
from optim.kernels.codec.reference import Convolved
from optim.layers import rope
from optim.measure import tally
from zerostream.workloads.speech.codec.layers import CausalConv, CausalUpsample, Snake, WindowedLayer
from zerostream.workloads.speech.codec.model import Codec
from zerostream.workloads.speech.config import CODEBOOKS


def codec_variants(codec: Codec) -> Variants[Any]:
    return Variants[Any](codec, fusion=fuse_codec)


def fuse_codec(codec: Codec) -> FusedCodec:
    if reason := hardware.kernel_obstacle(codec.sums.device):
        raise hardware.Unavailable(reason)
    return FusedCodec(codec)


class Part(nn.Module):
    """`carried` is the shape of the latest input that it keeps from one chunk to the next."""

    carried: tuple[int, int]


class FusedState:
    """One stream's past, in one tensor that never moves. Parts only read it, and `commit` moves it all on at once."""

    def __init__(self, codec: FusedCodec) -> None:
        parts = [part for part in codec.modules() if isinstance(part, Part)]
        sizes = [part.carried[0] * part.carried[1] for part in parts]
        self.held = codec.codebooks.new_zeros(sum(sizes))
        self.past = {part: rows.view(part.carried) for part, rows in zip(parts, self.held.split(sizes), strict=True)}
        self.frame = torch.zeros(1, dtype=torch.int64, device=self.held.device)
        self._inputs: dict[Part, Tensor] = {}

    def reset(self) -> None:
        self.held.zero_()
        self.frame.zero_()
        self._inputs.clear()

    def before(self, part: Part, x: Tensor) -> Tensor:
        """The past of `part`, whose next input is `x`."""
        if part.carried[0]:
            self._inputs[part] = x
        return self.past[part]

    def commit(self, frames: int) -> None:
        """The parts that ran must be the first ones, as they are after either half of the codec."""
        ran = [(past, self._inputs.pop(part)) for part, past in self.past.items() if part in self._inputs]
        latest = torch.cat([rows.flatten() for past, x in ran for rows in (past[len(x) :], x[-len(past) :])])
        self.held[: len(latest)] = latest
        self.frame += frames


class Convolution(Part):
    """From `weight` [outputs, taps, inputs]. Each row of its output is cut into `stride` rows."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Snake | str | None = None,
        *,
        reach: int = 0,
        stride: int = 1,
        eps: float | None = None,
    ) -> None:
        super().__init__()
        self.weight, self.carried, self.stride = weight.contiguous(), (reach, weight.shape[2]), stride
        if weight.is_cuda:  # to the nearest TF32: the matrix units would cut towards zero
            rounded = ((self.weight.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
            self.weight = rounded.where(self.weight == self.weight, self.weight)
        self.bias = weight.new_zeros(len(weight)) if bias is None else bias.repeat(stride)
        self.settings: dict[str, Any] = {"eps": eps, "activation": activation}
        if isinstance(activation, Snake):
            factors = torch.cat((activation.frequency, activation.gain), 1).T.repeat(1, stride)
            self.settings |= {"activation": "snake", "snake": factors.contiguous()}

    def forward(self, x: Tensor, state: FusedState, residual: Tensor | None = None) -> Convolved:
        both = kernels.for_tensor(x, "codec").convolve(
            x, state.before(self, x), self.weight, self.bias, residual=residual, **self.settings
        )
        return Convolved(*(signal.view(len(x) * self.stride, -1) for signal in both))


def _linear(linear: nn.Linear, inputs: Tensor | None = None, outputs: Tensor | None = None, **how: Any) -> Convolution:
    """With its `inputs` and `outputs` scaled."""
    weight, bias = linear.weight.data, None if linear.bias is None else linear.bias.data
    if inputs is not None:
        weight = weight * inputs
    if outputs is not None:
        weight, bias = weight * outputs[:, None], None if bias is None else bias * outputs
    return Convolution(weight[:, None], bias, **how)


def _causal(layer: CausalConv, snake: Snake | None = None) -> Convolution:
    return Convolution(layer.conv.weight.mT, layer.conv.bias, snake, reach=layer.carried[-1])


def _upsample(layer: CausalUpsample, snake: Snake | None = None) -> Convolution:
    """Where kernels overlap, the second half of each falls on the next input's rows, so it is the older tap."""
    (stride,) = layer.conv.stride
    weight = layer.conv.weight.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
    return Convolution(weight, layer.conv.bias, snake, reach=layer.carried[-1], stride=stride)


class FusedWindowedLayer(Part):
    def __init__(self, layer: WindowedLayer) -> None:
        super().__init__()
        self.carried, eps = (layer.carried[2], layer.qkv.out_features), layer.mlp_norm.eps
        self.qkv = _linear(layer.qkv, layer.attention_norm.weight, eps=eps)
        self.out = _linear(layer.out, outputs=layer.attention_scale)
        pairs = (layer.gate_up.weight * layer.mlp_norm.weight).unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
        self.gate_up = Convolution(pairs[:, None], None, "swiglu", eps=eps)
        self.down = _linear(layer.down, outputs=layer.mlp_scale)

    def forward(self, x: Tensor, state: FusedState, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(x, state).plain
        attended = kernels.for_tensor(x, "codec").attend_window(qkv, state.before(self, qkv), state.frame, cos, sin)
        x = self.out(attended, state, x).plain
        return self.down(self.gate_up(x, state).active, state, x).plain


class FusedConvNeXt(Part):
    """The upsampling before it too."""

    def __init__(self, upsample: CausalUpsample, layer: Any) -> None:
        super().__init__()
        self.carried, self.norm = (layer.dwconv.carried[2], layer.dwconv.carried[1]), layer.norm
        self.taps, self.bias = layer.dwconv.conv.weight[:, 0], layer.dwconv.conv.bias
        self.upsample = _upsample(upsample)
        self.widen, self.narrow = _linear(layer.pwconv1, activation="gelu"), _linear(layer.pwconv2, None, layer.gamma)

    def forward(self, x: Tensor, state: FusedState) -> Tensor:
        x = self.upsample(x, state).plain
        windows = torch.cat((state.before(self, x), x)).unfold(0, self.taps.shape[1], 1)
        mixed = self.norm((windows * self.taps).sum(2) + self.bias)
        return self.narrow(self.widen(mixed, state).active, state, x).plain


class FusedStage(nn.Module):
    """An upsampling and its residual units. It takes and returns signals that have been through their Snake."""

    def __init__(self, stage: Any, following: Snake) -> None:
        super().__init__()
        _, upsample, *units = stage
        snakes = [*(unit.act1 for unit in units), following]
        self.upsample = _upsample(upsample, snakes[0])
        self.wide = nn.ModuleList(_causal(unit.conv1, unit.act2) for unit in units)
        self.pointwise = nn.ModuleList(map(_causal, (unit.conv2 for unit in units), snakes[1:]))

    def forward(self, active: Tensor, state: FusedState) -> Tensor:
        x, active = self.upsample(active, state)
        for wide, pointwise in zip(self.wide, self.pointwise, strict=True):
            x, active = pointwise(wide(active, state).active, state, x)
        return active


class FusedCodec(nn.Module):
    """Has the `decode` and `latents` of `Codec`, over a state of its own."""

    def __init__(self, codec: Any) -> None:
        super().__init__()
        config, device = codec.config, codec.sums.device
        self.codebooks = codec.sums / codec.usage.clamp_min(1e-5)[:, None]
        self.starts = torch.arange(0, len(self.codebooks), config.codebook_size, device=device)
        projections = [codec.first_projection.weight, *[codec.rest_projection.weight] * (CODEBOOKS - 1)]
        self.project = Convolution(torch.cat(projections, 1).mT)
        self.pre_conv, self.input_proj = _causal(codec.pre_conv), _linear(codec.input_proj)

        speeds = rope.frequencies(config.head_dim, config.rope_theta).to(device)
        self.cos, self.sin = rope.angles(torch.arange(1 - config.window, 1, device=device), speeds, torch.float32)
        self.layers = nn.ModuleList(map(FusedWindowedLayer, codec.layers))
        self.output_proj = _linear(codec.output_proj, codec.norm.weight, eps=config.eps)

        first, *stages, last_snake, last = codec.wave
        snakes: Iterator[Snake] = iter([*(stage[0] for stage in stages), last_snake])
        self.upsample = nn.ModuleList(FusedConvNeXt(*pair) for pair in codec.upsample)
        self.first = _causal(first, next(snakes))
        self.stages = nn.ModuleList(map(FusedStage, stages, snakes))
        self.last = _causal(last)

    def decode(self, codes: Tensor, state: FusedState) -> Tensor:
        x = self._latents(codes, state)
        for layer in self.upsample:
            x = layer(x, state)
        x = self.first(x, state).active
        for stage in self.stages:
            x = stage(x, state)
        samples = self.last(x, state).plain.flatten()
        state.commit(len(codes))
        return samples

    def latents(self, codes: Tensor, state: FusedState) -> Tensor:
        x = self._latents(codes, state)
        state.commit(len(codes))
        return x.T[None]

    def _latents(self, codes: Tensor, state: FusedState) -> Tensor:
        tally.count("fusion")
        x = self.codebooks[codes + self.starts].flatten(1)
        for part in (self.project, self.pre_conv, self.input_proj):
            x = part(x, state).plain
        for layer in self.layers:
            x = layer(x, state, self.cos, self.sin)
        return self.output_proj(x, state).plain
