"""What the 8-bit linears share: finding the linears, and standing in for a weight that the model reads itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim.clone import saving_pretrained
from optim.measure import tally

Where = Callable[[str, nn.Linear], bool]

READ_ONLY = "An 8-bit weight cannot be written to. Change or merge into the original, and then convert it."


class QuantisedLinear(nn.Linear):
    """Its buffer `weight` is in 8 bits, [outputs, inputs]. It is an `nn.Linear` so that PEFT can adapt it."""

    switch: ClassVar[str]

    def __init__(self, linear: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.biased = linear.bias is not None
        self.out_features, self.in_features = linear.weight.shape
        self.original_dtype = linear.weight.dtype
        self.stands_in = self.transposed = False

    @property
    def stored(self) -> Tensor:
        return self._buffers["weight"]  # type: ignore[return-value]

    def widened(self) -> Tensor:
        """The weight that this linear multiplies by, in float32."""
        raise NotImplementedError

    def stand_in_for(self, original: nn.Module) -> QuantisedLinear:
        """Someone else's model may read `weight`, as T5 does. From now on that gives what `original` would hold."""
        self.stands_in, self.transposed, self.training = True, type(original) is not nn.Linear, original.training
        for table in ("_forward_pre_hooks", "_forward_hooks"):
            for name in (table, f"{table}_with_kwargs"):
                vars(self)[name] = vars(original)[name]
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and vars(self).get("stands_in"):
            return self._read() if torch.compiler.is_compiling() else _Widened(self)
        return super().__getattr__(name)

    def _as_original(self) -> Tensor:
        weight = self.widened().to(self.original_dtype)
        return weight.T if self.transposed else weight

    def _read(self) -> Tensor:
        """The model is about to compute with the weight itself, as `nn.TransformerEncoderLayer` does."""
        tally.count(self.switch)
        return self._as_original().contiguous()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantisedLinear:
        """A cast changes what the linear stands for, and leaves the 8 bits and their scales as they are."""
        self.original_dtype = fn(self.stored.new_empty(0, dtype=self.original_dtype)).dtype
        held = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        self._buffers.update({name: buffer.reshape(-1).view(torch.uint8) for name, buffer in held.items()})
        try:
            return super()._apply(fn, recurse)
        finally:
            for name, old in held.items():
                new: Any = self._buffers[name]
                self._buffers[name] = old if new.device == old.device else new.view(old.dtype).view(old.shape)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not (self.stands_in and saving_pretrained()):
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self._as_original().contiguous().cpu()
        if self.biased:
            destination[f"{prefix}bias"] = self.bias.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        if getattr(state_dict.get(f"{prefix}weight"), "dtype", self.stored.dtype) != self.stored.dtype:
            raise RuntimeError(f"{prefix}weight: {READ_ONLY}")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class _Widened(Tensor):
    """Has the original weight's shape and dtype, which is all that most models ask. Its values are made on use."""

    linear: QuantisedLinear
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, linear: QuantisedLinear) -> _Widened:
        shape = linear.stored.shape[::-1] if linear.transposed else linear.stored.shape
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=linear.original_dtype, device=linear.stored.device)
        weight.linear = linear
        return weight

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY)
        args, kwargs = pytree.tree_map_only(cls, lambda lazy: lazy.linear._read(), (args, kwargs))
        return operator(*args, **kwargs or {})

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(READ_ONLY)


def as_linear(module: nn.Module) -> nn.Linear | None:
    """An `nn.Linear` itself, or one over the weights of transformers' `Conv1D`, which is a linear stored transposed."""
    if type(module) is nn.Linear:
        return module
    if type(module).__name__ != "Conv1D" or getattr(module._parameters.get("weight"), "ndim", 0) != 2:
        return None
    linear = nn.Linear(1, 1, device="meta")
    linear.weight, linear.bias = nn.Parameter(module.weight.detach().T, False), module.bias  # type: ignore[operator, assignment]
    linear.out_features, linear.in_features = linear.weight.shape
    return linear


def is_inside_block(name: str) -> bool:
    return any(part.isdigit() for part in name.split(".")[:-1])
