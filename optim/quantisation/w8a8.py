"""The `fp8` switch for linears that take thousands of rows at once: weights and activations are both E4M3."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import optim.kernels.dit.reference as dit_reference
from optim import hardware, kernels
from optim.clone import M, clone
from optim.kernels.dit.reference import E4M3_MAX, Product, Rows
from optim.measure import tally
from optim.quantisation.base import QuantisedLinear

row_kernels = partial(kernels.for_tensor, family="dit")


class W8A8Linear(QuantisedLinear):
    """The product is per-tensor, the form that every FP8 GPU supports.

    Each row of activations still has a scale of its own, which is applied to the result. So one outlying token
    costs the others nothing, and no pass over the whole tensor is needed to find its maximum.
    """

    switch = "fp8"
    scale: Tensor
    one: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        weight = linear.weight.detach()
        scale = weight.abs().amax().float().clamp_min(1e-20) / E4M3_MAX
        self.register_buffer("weight", (weight.float() / scale).to(torch.float8_e4m3fn).contiguous())
        self.register_buffer("scale", scale)
        self.register_buffer("one", torch.ones_like(scale))
        self.bias = nn.Parameter(weight.new_zeros(len(weight)), False) if linear.bias is None else linear.bias

    def widened(self) -> Tensor:
        return self.stored.float() * self.scale

    def product(self, rows: Rows) -> Product:
        """For a caller whose own kernels quantise the input and finish the output."""
        tally.count("fp8")
        (values, row_scale), dtype = rows, self.bias.dtype
        if values.is_cuda:
            raw = torch._scaled_mm(values, self.stored.t(), self.one, self.scale, out_dtype=dtype, use_fast_accum=True)
        else:
            raw = (values.float() @ self.stored.float().t() * self.scale).to(dtype)
        return Product(raw, row_scale, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        # Inductor can fuse the reference into its neighbours, which it cannot do with a kernel.
        run = dit_reference if torch.compiler.is_exporting() else row_kernels(x)
        rows = run.activate(Product(x.reshape(-1, x.shape[-1]).contiguous()), quantise=True)
        return run.activate(self.product(rows))[0].view(*x.shape[:-1], self.out_features)


def product(linear: nn.Module, rows: Rows) -> Product:
    """Any linear between two kernels. Only a `W8A8Linear` takes quantised rows."""
    return linear.product(rows) if isinstance(linear, W8A8Linear) and len(rows) > 1 else Product(linear(*rows))


def w8a8(model: M, where: Callable[[str, nn.Linear], bool]) -> M:
    """A clone of `model` with a `W8A8Linear` for each linear for which `where(name, linear)` holds."""
    if reason := hardware.fp8_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)

    def replace(name: str, part: nn.Module) -> nn.Module | None:
        return W8A8Linear(part).stand_in_for(part) if type(part) is nn.Linear and where(name, part) else None

    result = clone(model, replace)
    if not any(isinstance(part, W8A8Linear) for part in result.modules()):
        raise ValueError(f"w8a8 matched no nn.Linear in {type(model).__name__}.")
    return result
