"""The Triton twin of each function in `reference`."""

import torch.nn.functional as F
from torch import Tensor

from optim.kernels.batched.attention import attend
from optim.kernels.batched.codec import attend_window, carry, convolve, depthwise_norm
from optim.kernels.batched.matmul import add_norm, matmul, quantise
from optim.kernels.batched.paged import attend_pages
from optim.kernels.batched.sampler import sample

__all__ = [
    "add_norm",
    "attend",
    "attend_pages",
    "attend_window",
    "carry",
    "convolve",
    "depthwise_norm",
    "matmul",
    "quantise",
    "sample",
    "swiglu",
]


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up
