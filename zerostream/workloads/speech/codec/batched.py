"""The codec for chunks of many streams at once. A chunk's sound does not depend on the others, bit for bit.

It has the folded weights of `FusedCodec`. Sums and the residual stream are float32, and the operands of products are
`dtype`. float16 has TF32's mantissa at twice the speed, but not its range: an overflow makes the audio not finite.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optim import kernels
from optim.kernels.batched import Chunks
from optim.measure import tally
from zerostream.workloads.speech.codec.fused import Convolution, FusedCodec, Part
from zerostream.workloads.speech.codec.model import Codec
from zerostream.workloads.speech.config import CODEBOOKS


def pack(pieces: Sequence[tuple[np.ndarray, int, Tensor]], frames: int) -> np.ndarray:
    """The input of `decode`, padded to `frames`. A piece is codes [F, 16], and their stream's age and state."""
    plan, start = np.zeros((len(Chunks._fields) + CODEBOOKS, frames), np.int64), 0
    plan[0] = -1
    for number, (codes, age, state) in enumerate(pieces):
        span = plan[:, start : start + len(codes)]
        span[0], span[1], span[4:] = number, range(age, age + len(codes)), codes.T
        span[2:4, 0] = len(codes), state.data_ptr()
        start += len(codes)
    return plan


class BatchedCodec:
    def __init__(self, codec: Codec, dtype: torch.dtype) -> None:
        self.net: Any = FusedCodec(codec)
        self.net.codebooks = self.net.codebooks.to(dtype)
        self.ones = self.net.codebooks.new_ones(codec.config.width)
        self.scales: dict[Part, Tensor] = {}
        self.offsets: dict[Part, int] = {}
        self.state_size = 0
        for part in self.net.modules():
            if isinstance(part, Convolution):  # each filter is brought near 1, so that none is lost below float16
                self.scales[part] = scale = part.weight.abs().amax((1, 2)).clamp_min(1e-30).log2().ceil().exp2()
                part.weight = (part.weight / scale[:, None, None]).to(dtype)
            if isinstance(part, Part):
                self.offsets[part] = self.state_size
                self.state_size += -(-part.carried[0] * part.carried[1] // 16) * 16
        layer: Any
        for layer in self.net.upsample:
            layer.taps = layer.taps.T.contiguous()

    def new_state(self) -> Tensor:
        return self.ones.new_zeros(self.state_size)

    def decode(self, plan: Tensor, fused: bool) -> Tensor:
        """The samples [frames, 1920] of what `pack` made. They are not yet clamped, so an overflow shows."""
        net, run, chunks = self.net, kernels.for_tensor(plan, "batched"), Chunks(*plan[:4])
        if fused:
            tally.count("fusion")

        def with_past(part: Part, x: Tensor) -> Tensor:
            if part.carried[0]:
                run.carry(x, chunks, self.offsets[part], part.carried[0])
            return x

        def convolve(part: Convolution, x: Tensor, reader: Any = None, **how: Any) -> tuple[Tensor, Tensor]:
            """The plain result, if asked for or if there is no `reader`, and the input of the `reader`."""
            if part.settings["eps"] is not None:
                x = run.add_norm(None, x, self.ones, part.settings["eps"])[0]
            if reader is None:
                how["plain"] = True
            else:
                how |= {"activation": part.settings["activation"] or "identity", "gap": reader.carried[0]}
            how |= {"reach": part.carried[0], "stride": part.stride, "snake": part.settings.get("snake")}
            return run.convolve(
                with_past(part, x), chunks, part.weight, self.scales[part], part.bias, fused=fused, **how
            )

        x = net.codebooks[plan[4:].T.contiguous() + net.starts].flatten(1)
        _, x = convolve(net.project, x, net.pre_conv)
        _, x = convolve(net.pre_conv, x, net.input_proj)
        x, _ = convolve(net.input_proj, x)
        for layer in net.layers:
            qkv = with_past(layer, convolve(layer.qkv, x, layer)[1])
            x, _ = convolve(layer.out, run.attend_window(qkv, chunks, net.cos, net.sin), residual=x)
            x, _ = convolve(layer.down, convolve(layer.gate_up, x, layer.down)[1], residual=x)

        readers = [*(layer.upsample for layer in net.upsample), net.first]
        _, active = convolve(net.output_proj, x, readers[0])
        for layer, reader in zip(net.upsample, readers[1:], strict=True):
            x, active = convolve(layer.upsample, active, layer, plain=True)
            norm = (layer.norm.weight, layer.norm.bias, layer.norm.eps)
            mixed = run.depthwise_norm(with_past(layer, active), chunks, layer.taps, layer.bias, *norm)
            _, active = convolve(layer.narrow, convolve(layer.widen, mixed, layer.narrow)[1], reader, residual=x)

        readers = [*(stage.upsample for stage in net.stages), net.last]
        _, active = convolve(net.first, active, readers[0])
        for stage, following in zip(net.stages, readers[1:], strict=True):
            x, active = convolve(stage.upsample, active, stage.wide[0], plain=True)
            for wide, pointwise, reader in zip(stage.wide, stage.pointwise, [*stage.wide[1:], following], strict=True):
                _, active = convolve(wide, active, pointwise)
                x, active = convolve(pointwise, active, reader, residual=x, plain=reader is not following)
        return convolve(net.last, active)[0].view(plan.shape[1], -1)
