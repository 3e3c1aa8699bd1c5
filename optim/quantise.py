"""The `fp8` switch: linears whose weights are stored as E4M3."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from optim import hardware, kernels, tally
from optim.clone import M, clone

E4M3_MAX = 448.0


class FP8Linear(nn.Module):
    """Weight-only FP8 with a scale for each output row.

    Decoding is bound by reading weights, so quantising activations would gain nothing, and one outlier
    (the trained speech predictor reaches 1.8e5) would flush the rest of its row to zero.
    """

    weight: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        wide = linear.weight.detach().float()
        scale = wide.abs().amax(dim=1).clamp_min(1e-30) / E4M3_MAX
        self.register_buffer("weight", (wide / scale[:, None]).to(torch.float8_e4m3fn).contiguous())
        self.register_buffer("scale", scale)
        self.bias = linear.bias

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, scale and bias, for a kernel that is about to use them."""
        tally.count("fp8")
        return self.weight, self.scale, self.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return kernels.for_tensor(x).matvec(rows, *self.operands()).view(*x.shape[:-1], -1)


def fp8(model: M, where: Callable[[str, nn.Linear], bool] | None = None) -> M:
    """A clone of `model` with FP8 weights in each linear for which `where(name, linear)` holds.

    By default those are the linears inside repeated blocks, which leaves out heads and embeddings.
    """
    if reason := hardware.fp8_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)
    chosen = {
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear and (where(name, module) if where else _is_inside_block(name))
    }
    if not chosen:
        raise ValueError(f"fp8 matched no nn.Linear in {type(model).__name__}.")
    return clone(model, lambda name, module: FP8Linear(module) if name in chosen else None)  # type: ignore[arg-type]


def _is_inside_block(name: str) -> bool:
    return any(part.isdigit() for part in name.split(".")[:-1])
