"""TAEHV under `fusion`. Its time goes on passes over large pictures, so this makes fewer of them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim.clone import clone
from zerostream.workloads.video.decoders import Grow, Memory, Taehv


class FusedMemory(Memory):
    """cuDNN adds the bias and the residual, and applies the ReLU, inside each convolution."""

    def __init__(self, memory: Memory) -> None:
        nn.Module.__init__(self)
        self.conv = memory.conv

    def mix(self, both: Tensor, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return super().mix(both, x)
        first, second, third = (part for part in self.conv if isinstance(part, nn.Conv2d))
        same_size = (1, 1), (1, 1), (1, 1), 1  # stride, padding, dilation, groups
        for conv in (first, second):
            both = torch.cudnn_convolution_relu(both, conv.weight, conv.bias, *same_size)
        return torch.cudnn_convolution_add_relu(both, third.weight, x, 1.0, third.bias, *same_size)


class FusedGrow(nn.Module):
    """Repeating each pixel and then convolving 3x3 is one transposed 4x4 convolution, at 4/9 of the work."""

    weight: Tensor

    def __init__(self, grow: Grow, following: nn.Conv2d) -> None:
        super().__init__()
        self.grow = grow
        taps = F.pad(following.weight.float().flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
        summed = F.avg_pool2d(taps, 2, stride=1, divisor_override=1)
        self.register_buffer("weight", summed.to(following.weight.dtype).contiguous(memory_format=torch.channels_last))

    def forward(self, x: Tensor) -> Tensor:
        frames = self.grow.frames(x).flatten(0, 1).permute(0, 3, 1, 2)
        return F.conv_transpose2d(frames, self.weight, stride=2, padding=1)


def fuse_taehv(taehv: Taehv) -> Taehv:
    fused = clone(taehv, lambda _, part: FusedMemory(part) if isinstance(part, Memory) else None)
    layers = fused.decoder
    for index, layer in enumerate(list(layers)):
        if isinstance(layer, Grow) and isinstance(following := layers[index + 1], nn.Conv2d):
            layers[index], layers[index + 1] = FusedGrow(layer, following), nn.Identity()
    return fused
