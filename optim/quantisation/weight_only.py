"""The `fp8` and `int8` switches: linears whose weights are stored in 8 bits.

Decoding is bound by reading weights, so quantising activations would gain nothing, and one outlier
(the trained speech predictor reaches 1.8e5) would flush the rest of its row to zero.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import hardware, kernels
from optim.clone import M, clone, moved
from optim.layers.decoder import DecoderLayer
from optim.measure import tally
from optim.quantisation.base import QuantisedLinear, Where, as_linear, is_inside_block

E4M3_MAX = 448.0

KERNEL_ROWS = 8
"""The kernel reads the whole weight again for each row. Beyond this many, widening it once is the cheaper way."""


class WeightOnlyLinear(QuantisedLinear):
    """The weight is `stored * scale[:, None]`, times `columns` if there are any."""

    scale: Tensor
    columns: Tensor | None

    def __init__(self, linear: nn.Linear, stored: Tensor, scale: Tensor, columns: Tensor | None = None) -> None:
        super().__init__(linear)
        self.register_buffer("weight", stored.contiguous())
        self.register_buffer("scale", scale)
        self.register_buffer("columns", columns)
        self.bias = linear.bias

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weight, scale and bias, for a kernel that is about to use them. The input is scaled by `columns`."""
        tally.count(self.switch)
        return self.stored, self.scale, self.bias

    def widened(self) -> Tensor:
        weight = self.stored.float() * self.scale[:, None]
        return weight if self.columns is None else weight * self.columns

    def forward(self, x: Tensor) -> Tensor:
        weight, scale, bias = self.operands()
        if x.shape[-1] != self.in_features:  # the kernel would read out of bounds
            raise ValueError(f"This linear takes {self.in_features} features, and was given {x.shape[-1]}.")
        if not 0 < x.numel() <= KERNEL_ROWS * self.in_features:
            return F.linear(x, self.widened().to(x.dtype), bias)
        rows = x.reshape(-1, self.in_features).contiguous()
        return kernels.for_tensor(x).matvec(rows, weight, scale, bias, columns=self.columns).view(*x.shape[:-1], -1)


class FP8Linear(WeightOnlyLinear):
    """E4M3, with a scale for each output row."""

    switch = "fp8"

    def __init__(self, linear: nn.Linear, device: torch.device | None = None) -> None:
        wide = linear.weight.detach().to(device).float()
        scale = wide.abs().amax(dim=1).clamp_min(1e-30) / E4M3_MAX
        super().__init__(linear, (wide / scale[:, None]).to(torch.float8_e4m3fn), scale)


class Int8Linear(WeightOnlyLinear):
    """INT8, with a scale for each output row and, if `columns` are given, for each input.

    A few large columns set most rows' scales. Evening the columns out first is as exact as scales for groups of 64,
    and costs the kernel's inner loop nothing.
    """

    switch = "int8"

    def __init__(self, linear: nn.Linear, device: torch.device | None = None, columns: Tensor | None = None) -> None:
        wide = linear.weight.detach().to(device).float()
        wide = wide if columns is None else wide / columns
        scale = wide.abs().amax(dim=1).clamp_min(1e-30) / 127
        super().__init__(linear, (wide / scale[:, None]).round().to(torch.int8), scale, columns)


def column_scales(linear: nn.Linear, device: torch.device | None) -> Tensor:
    """The size of each column against the others, with every row counting alike."""
    sizes = F.normalize(linear.weight.detach().to(device).float(), dim=1).norm(dim=0)
    return (sizes / sizes.mean().clamp_min(1e-30)).clamp(1 / 16, 16)


def operands(linear: nn.Module) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What a fused kernel takes of a plain or an 8-bit linear: its weight, scale and bias."""
    if not isinstance(linear, WeightOnlyLinear):
        return linear.weight, None, linear.bias  # type: ignore[return-value]
    if linear.columns is not None:
        raise ValueError("This linear scales its input: pass its `columns` on, or convert with int8(columns=False).")
    return linear.operands()


@dataclass(frozen=True)
class FP8Report:
    """Which linears are in 8 bits, which are not, and the bytes of the former's weights before and after."""

    converted: tuple[str, ...]
    kept: tuple[str, ...]
    bytes_before: int
    bytes_after: int
    format: str = "FP8"

    def __str__(self) -> str:
        share = f"{len(self.converted)} of {len(self.converted) + len(self.kept)} linears are {self.format}"
        return f"{share}: {self.bytes_before / 1e6:.1f} MB of weights became {self.bytes_after / 1e6:.1f} MB"


def fp8(model: M, where: Where | None = None, *, device: torch.device | str | None = None) -> M:
    """A clone of `model` with FP8 weights in each linear for which `where(name, linear)` holds.

    By default those are the linears inside repeated blocks, which leaves out heads and embeddings.

    The clone holds no reference to the weights that it replaces, so `model = fp8(model)` frees them. With `device`,
    the clone is built there one linear at a time, and that device never has to hold the originals.
    """
    target = None if device is None else torch.device(device)
    chosen = _choose("fp8", model, where, target, hardware.fp8_obstacle)
    return _convert(model, chosen, target, lambda name: FP8Linear(chosen[name], target))


def int8(model: M, where: Where | None = None, *, device: torch.device | str | None = None, columns: bool = True) -> M:
    """`fp8`, with INT8 weights: several times closer to the original, and for any GPU that Triton supports.

    Without `columns` there are only row scales, for a kernel of your own that reads `operands(linear)`.
    """
    target = None if device is None else torch.device(device)
    chosen = _choose("int8", model, where, target, hardware.kernel_obstacle)

    def convert(name: str) -> WeightOnlyLinear:
        linear, parent = chosen[name], model.get_submodule(name.rpartition(".")[0])
        if isinstance(parent, DecoderLayer):
            return _in_decoder(parent, name.rpartition(".")[2], target)
        return Int8Linear(linear, target, column_scales(linear, target) if columns else None)

    return _convert(model, chosen, target, convert)


def fp8_report(model: nn.Module) -> FP8Report:
    """What `fp8` or `int8` converted, read from the model that it returned."""
    converted = {name: module for name, module in model.named_modules() if isinstance(module, QuantisedLinear)}
    linears = [name for name, part in model.named_modules() if isinstance(part, nn.Linear) or as_linear(part)]
    return FP8Report(
        converted=tuple(converted),
        kept=tuple(name for name in linears if name not in converted),
        bytes_before=sum(linear.stored.numel() * linear.original_dtype.itemsize for linear in converted.values()),
        bytes_after=sum(buffer.nbytes for linear in converted.values() for buffer in linear.buffers()),
        format=next((linear.switch.upper() for linear in converted.values()), "FP8"),
    )


def _choose(
    switch: str,
    model: nn.Module,
    where: Where | None,
    target: torch.device | None,
    obstacle: Callable[[torch.device], str | None],
) -> dict[str, nn.Linear]:
    linears = {name: linear for name, module in model.named_modules() if (linear := as_linear(module))}
    chosen = {name: each for name, each in linears.items() if (where(name, each) if where else is_inside_block(name))}
    if not chosen:
        cause = "none was accepted by `where`" if where else "none is inside a numbered block, so pass `where`"
        found = f"of its {len(linears)}, such as {next(iter(linears))!r}, {cause}" if linears else "it has none"
        raise ValueError(f"{switch} matched no nn.Linear in {type(model).__name__}: {found}.")
    if reason := obstacle(target or chosen[min(chosen)].weight.device):
        raise hardware.Unavailable(reason)
    return chosen


def _convert(
    model: M, chosen: dict[str, nn.Linear], target: torch.device | None, convert: Callable[[str], WeightOnlyLinear]
) -> M:
    def replace(name: str, module: nn.Module) -> nn.Module | None:
        if isinstance(module, DecoderLayer):
            _fold_columns(module)
        if name not in chosen:
            return None
        ours = isinstance(model.get_submodule(name.rpartition(".")[0]), DecoderLayer)
        return convert(name) if ours else convert(name).stand_in_for(module)

    converted = clone(model, replace)
    return converted if target is None else moved(converted, target)


_NORMS = {"qkv": "attention_norm", "gate_up": "mlp_norm"}


def _in_decoder(layer: DecoderLayer, part: str, target: torch.device | None) -> Int8Linear:
    """With column scales that `_fold_columns` can take over exactly. `out` has none: the cache is what feeds it."""
    linear = getattr(layer, part)
    columns = None if part == "out" else column_scales(linear, target)
    if part in _NORMS:
        norm = getattr(layer, _NORMS[part]).weight.detach().to(target)
        scaled = (norm.float() * columns).to(norm.dtype).float()
        columns = torch.where(scaled == 0, columns, scaled / norm)  # type: ignore[arg-type]
    return Int8Linear(linear, target, columns)


def _fold_columns(layer: DecoderLayer) -> None:
    """Move each column scale into what makes that input, so that a decoder's kernels see only row scales."""
    for part, name in _NORMS.items():
        linear, norm = getattr(layer, part), getattr(layer, name)
        if getattr(linear, "columns", None) is not None:
            scaled = norm.weight.detach().to(linear.columns) * linear.columns
            norm.weight, linear.columns = nn.Parameter(scaled.to(norm.weight.dtype), False), None
    down, source = layer.down, layer.gate_up
    if isinstance(down, WeightOnlyLinear) and down.columns is not None:
        factors = torch.cat((torch.ones_like(down.columns), down.columns))  # the gate's rows, then those that it gates
        for name in ("scale" if isinstance(source, WeightOnlyLinear) else "weight", "bias"):
            if (held := getattr(source, name)) is not None:
                scaled = (held.detach().to(factors).t() * factors).t().to(held.dtype).contiguous()
                setattr(source, name, nn.Parameter(scaled, False) if isinstance(held, nn.Parameter) else scaled)
        down.columns = None
