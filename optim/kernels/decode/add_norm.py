"""A residual add and the RMSNorm after it, for any number of rows. Values are rounded where stock code rounds them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, wait_for_producer


@triton.jit
def chained_add_norm(
    Residual,
    Delta,
    Weight,
    Total,
    Y,
    K: tl.constexpr,
    EPS: tl.constexpr,
    ADDED: tl.constexpr,
    CENTRED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    columns = tl.arange(0, BLOCK_K)
    inside = columns < K
    weight = tl.load(Weight + columns, mask=inside, other=0.0).to(tl.float32)

    row = wait_for_producer(CHAINED) + tl.program_id(0).to(tl.int64) * K + columns
    total = tl.load(Residual + row, mask=inside, other=0.0)
    if ADDED:
        delta = tl.load(Delta + row, mask=inside, other=0.0)
        total = (total.to(tl.float32) + delta.to(tl.float32)).to(Total.dtype.element_ty)
        tl.store(Total + row, total, mask=inside)
    wide = total.to(tl.float32)
    unit = wide * tl.rsqrt(tl.sum(wide * wide) / K + EPS)
    if CENTRED:
        y = unit * (1.0 + weight)
    else:
        y = unit.to(total.dtype).to(tl.float32) * weight
    tl.store(Y + row, y.to(Y.dtype.element_ty), mask=inside)


def add_norm(
    delta: Tensor | None, residual: Tensor, weight: Tensor, eps: float, *, centred: bool
) -> tuple[Tensor, Tensor]:
    total = residual = residual.contiguous()
    if delta is not None:
        total = torch.empty_like(residual, dtype=torch.promote_types(residual.dtype, delta.dtype))
    y = torch.empty_like(total, dtype=total.dtype if centred else torch.promote_types(total.dtype, weight.dtype))
    width = residual.shape[-1]
    launch(
        chained_add_norm,
        (residual.numel() // width,),
        residual,
        residual if delta is None else delta.contiguous(),
        weight,
        total,
        y,
        K=width,
        EPS=eps,
        ADDED=delta is not None,
        CENTRED=centred,
        BLOCK_K=power_of_two(width),
        num_warps=4 if width <= 2048 else 8,
    )
    return y, total
