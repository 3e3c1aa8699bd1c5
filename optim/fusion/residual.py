"""The `(delta, residual)` contract: a residual add is left undone until the norm after it, which does both at once.

A stock layer's own `forward` still runs. It is handed a `Residual` in place of its hidden states, so its
`residual + output` only notes the two terms, and the last such pair crosses into the next layer.
"""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim import kernels
from optim.measure import tally


class Residual:
    """The value `residual + delta`. It can be added to and normalised, and nothing else, which is what makes
    deferring the add safe: a layer that does more with its hidden states fails on it."""

    __slots__ = ("delta", "residual")

    def __init__(self, delta: Tensor | None, residual: Tensor) -> None:
        self.delta, self.residual = delta, residual

    def __add__(self, delta: Tensor) -> Residual:
        if not isinstance(delta, Tensor) or delta.shape != self.residual.shape:
            return NotImplemented
        return Residual(delta, self.total())

    __radd__ = __add__

    def total(self) -> Tensor:
        return self.residual if self.delta is None else self.residual + self.delta


pytree.register_pytree_node(
    Residual,
    lambda pair: ([pair.delta, pair.residual], None),
    lambda parts, _: Residual(*parts),
    serialized_type_name="optim.Residual",
)


class AddNorm(nn.Module):
    """An RMSNorm that first settles the add that is pending."""

    def __init__(self, weight: Tensor, eps: float, centred: bool) -> None:
        super().__init__()
        self.weight, self.eps, self.centred = weight, eps, centred

    def forward(self, hidden: Residual | Tensor) -> Tensor:
        pair = hidden if isinstance(hidden, Residual) else Residual(None, hidden)
        if pair.delta is not None:
            tally.count("fusion")
        run = kernels.for_tensor(pair.residual).add_norm
        # The layer holds this same pair as its `residual`, and so gets the sum.
        normed, pair.residual = run(pair.delta, pair.residual, self.weight, self.eps, centred=self.centred)
        pair.delta = None
        return normed

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, scale={'1 + w' if self.centred else 'w'}"


def open_stream(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook before the first layer."""
    return (Residual(None, args[0]), *args[1:]) if isinstance(args[0], Tensor) else args


def close_stream(stack: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    """A hook after the stack: what `output_hidden_states` collected between the layers becomes tensors."""
    if isinstance(output, MutableMapping):
        if output.get("hidden_states"):
            output["hidden_states"] = _settled(output["hidden_states"])
        return output
    return _settled(output)


def _settled(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_settled, value))
    return value.total() if isinstance(value, Residual) else value
