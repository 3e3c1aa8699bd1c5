"""The `fp8` switch: linears whose weights are stored as E4M3."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import hardware, kernels
from optim.clone import M, clone, moved
from optim.measure import tally

E4M3_MAX = 448.0

KERNEL_ROWS = 8
"""The kernel reads the whole weight again for each row. Beyond this many, widening it once is the cheaper way."""


class FP8Linear(nn.Module):
    """Weight-only FP8 with a scale for each output row.

    Decoding is bound by reading weights, so quantising activations would gain nothing, and one outlier
    (the trained speech predictor reaches 1.8e5) would flush the rest of its row to zero.
    """

    weight: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear, device: torch.device | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.original_dtype = linear.weight.dtype
        wide = linear.weight.detach().to(device).float()
        scale = wide.abs().amax(dim=1).clamp_min(1e-30) / E4M3_MAX
        self.register_buffer("weight", (wide / scale[:, None]).to(torch.float8_e4m3fn).contiguous())
        self.register_buffer("scale", scale)
        self.bias = linear.bias

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, scale and bias, for a kernel that is about to use them."""
        tally.count("fp8")
        return self.weight, self.scale, self.bias

    def forward(self, x: Tensor) -> Tensor:
        weight, scale, bias = self.operands()
        if x.shape[-1] != self.in_features:  # the kernel would read out of bounds
            raise ValueError(f"This linear takes {self.in_features} features, and was given {x.shape[-1]}.")
        if not 0 < x.numel() <= KERNEL_ROWS * self.in_features:
            return F.linear(x, (weight.float() * scale[:, None]).to(x.dtype), bias)
        rows = x.reshape(-1, self.in_features).contiguous()
        return kernels.for_tensor(x).matvec(rows, weight, scale, bias).view(*x.shape[:-1], -1)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


@dataclass(frozen=True)
class FP8Report:
    """Which linears are FP8, which are not, and the bytes of the former's weights before and after."""

    converted: tuple[str, ...]
    kept: tuple[str, ...]
    bytes_before: int
    bytes_after: int

    def __str__(self) -> str:
        share = f"{len(self.converted)} of {len(self.converted) + len(self.kept)} linears are FP8"
        return f"{share}: {self.bytes_before / 1e6:.1f} MB of weights became {self.bytes_after / 1e6:.1f} MB"


def fp8(
    model: M, where: Callable[[str, nn.Linear], bool] | None = None, *, device: torch.device | str | None = None
) -> M:
    """A clone of `model` with FP8 weights in each linear for which `where(name, linear)` holds.

    By default those are the linears inside repeated blocks, which leaves out heads and embeddings.

    The clone holds no reference to the weights that it replaces, so `model = fp8(model)` frees them. With `device`,
    the clone is built there one linear at a time, and that device never has to hold the originals.
    """
    linears = {name: module for name, module in model.named_modules() if type(module) is nn.Linear}
    chosen = {name for name, linear in linears.items() if (where(name, linear) if where else _is_inside_block(name))}
    if not chosen:
        cause = "none was accepted by `where`" if where else "none is inside a numbered block, so pass `where`"
        found = f"of its {len(linears)}, such as {next(iter(linears))!r}, {cause}" if linears else "it has none"
        raise ValueError(f"fp8 matched no nn.Linear in {type(model).__name__}: {found}.")
    target = None if device is None else torch.device(device)
    if reason := hardware.fp8_obstacle(target or linears[min(chosen)].weight.device):
        raise hardware.Unavailable(reason)
    converted = clone(model, lambda name, _: FP8Linear(linears[name], target) if name in chosen else None)
    return converted if target is None else moved(converted, target)


def fp8_report(model: nn.Module) -> FP8Report:
    """What `fp8` converted, read from the model that it returned."""
    converted = {name: module for name, module in model.named_modules() if isinstance(module, FP8Linear)}
    return FP8Report(
        converted=tuple(converted),
        kept=tuple(name for name, module in model.named_modules() if isinstance(module, nn.Linear)),
        bytes_before=sum(linear.weight.numel() * linear.original_dtype.itemsize for linear in converted.values()),
        bytes_after=sum(linear.weight.nbytes + linear.scale.nbytes for linear in converted.values()),
    )


def _is_inside_block(name: str) -> bool:
    return any(part.isdigit() for part in name.split(".")[:-1])
