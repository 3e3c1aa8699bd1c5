"""Finding the calls of someone else's model that a CUDA graph can stand in for."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from optim import hardware
from optim.aot.compiler import CompiledBlock
from optim.aot.key import CONSTANTS, signature
from optim.graphs.graphed import Graphed
from optim.measure import tally

NOT_YET = "these shapes have not come often enough yet"
REMEMBERED = 1024
TRIES = 3
"""A first call may fill a table that later calls only read. One that changes after this many never stops."""


@dataclass(frozen=True)
class _Call:
    """Everything about a call but the values of its tensors."""

    module: nn.Module
    method: str
    key: Any
    nesting: pytree.TreeSpec = field(compare=False)
    others: Sequence[Any] = field(compare=False)
    """The arguments, flattened, with `Tensor` in the place of each tensor."""


class _OnDevice(TorchDispatchMode):
    """Refuses what would make the host wait for the GPU. Left to CUDA, that ruins the capture and torch's state."""

    def __init__(self) -> None:
        super().__init__()
        self.read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """Once the call is over, these are the tensors that outlive it, such as a table in an `lru_cache`."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tags, name = kwargs or {}, getattr(operator, "tags", ()), operator.__name__.partition(".")[0]
        tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
        self.read.update({id(tensor): tensor for tensor in tensors})
        if name == "index":
            waits = any(index.dtype == torch.bool for index in tensors[1:])
        elif name in ("_to_copy", "copy_"):
            waits = torch.device(kwargs.get("device") or tensors[0].device).type == "cpu"
        else:
            sized = "output_size" in kwargs  # as `repeat_interleave` can be
            waits = torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and not sized)
        if waits and any(tensor.is_cuda for tensor in tensors):
            raise RuntimeError(f"it reads the GPU's values on the host, in {name}")
        return operator(*args, **kwargs)


def _run(call: _Call, tensors: Sequence[Tensor]) -> Any:
    given = iter(tensors)
    args, kwargs = pytree.tree_unflatten([next(given) if v is Tensor else v for v in call.others], call.nesting)
    return getattr(call.module, call.method)(*args, **kwargs)


class GraphedCalls:
    """Runs a method of a module with any arguments. A call is watched first, and captured if it comes again.

    A replay runs no Python. So a call is fit only if it changes nothing on the host, writes to no argument, and
    returns only tensors and plain values. Objects that `is_state` accepts, such as a static cache, may be arguments.
    """

    def __init__(self, is_state: Callable[[Any], bool] = lambda value: False, one_pool: bool = False) -> None:
        failures: list[str] = []
        kept: dict[int, Tensor] = {}  # a graph holds only addresses, so their owner must not be able to free them

        def forward(call: _Call, *tensors: Tensor) -> Any:  # as a method, its cycle would keep dead graphs' memory
            if not hardware.capturing():
                return _run(call, tensors)
            try:
                with (watcher := _OnDevice()):
                    result = _run(call, tensors)
            except RuntimeError as error:
                if not hardware.out_of_memory(error):
                    failures.append(f"forward could not be captured ({tally.summary(error)})")
                raise
            kept.update(watcher.read)
            return result

        self.is_state, self.graphed, self.failures = is_state, Graphed(forward, one_pool=one_pool), failures
        self._verdicts: dict[_Call, int | str | None] = {}
        """The number of tries so far, or why the call is unfit, or None if it is fit."""

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "forward"
    ) -> Any:
        leaves, nesting = pytree.tree_flatten((args, kwargs))
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        objects = [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *CONSTANTS))]
        verdict: int | str | None = self._obstacle(given, objects)
        if verdict is None:
            tensors = [_dense(tensor) for tensor in given]
            others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            values = signature([*tensors, *(leaf if isinstance(leaf, CONSTANTS) else None for leaf in leaves)])
            key = nesting, values, snapshot(objects, 8), torch.is_inference_mode_enabled()
            call = _Call(module, method, key, nesting, others)
            verdict = self._verdicts.get(call, 0)
        if verdict is None:
            return self.graphed(call, *tensors)
        if isinstance(verdict, str):
            tally.skip("steady_graph", verdict)
            return getattr(module, method)(*args, **kwargs)
        if len(self._verdicts) >= REMEMBERED:
            self._verdicts.clear()
        result, self._verdicts[call] = _watch(call, tensors, objects, verdict)
        if isinstance(found := self._verdicts[call], str):
            tally.skip("steady_graph", found)
        elif not objects:  # a step with state comes again within the same run
            tally.skip("steady_graph", NOT_YET)
        for original, tensor in zip(given, tensors, strict=True):
            if found is not None and tensor is not original and not torch.equal(original, tensor):
                original.copy_(tensor)
        return result

    def _obstacle(self, tensors: list[Tensor], objects: list[Any]) -> str | None:
        if not any(_on_gpu(tensor) for tensor in tensors):
            return "CUDA graphs need a GPU"
        if not all(_on_gpu(tensor) for tensor in tensors):
            return "an argument is on the CPU, where a graph would freeze its value"
        if strangers := [type(value).__name__ for value in objects if not self.is_state(value)]:
            return f"the model was given a {strangers[0]}, and a graph takes only tensors and plain values"
        return None


def _watch(call: _Call, tensors: list[Tensor], objects: list[Any], tries: int) -> tuple[Any, int | str | None]:
    def state() -> Any:
        parts = (part for part in call.module.modules() if not isinstance(part, CompiledBlock))
        return [snapshot(vars(part), 2) for part in parts]

    before, held, copies = state(), snapshot(objects, 8), [tensor.clone() for tensor in tensors]
    result = _run(call, tensors)
    for leaf in pytree.tree_leaves(result):
        if not isinstance(leaf, (Tensor, *CONSTANTS)) and not any(leaf is value for value in objects):
            return result, f"the model returns a {type(leaf).__name__}, which a graph cannot make again"
        if isinstance(leaf, Tensor) and not _on_gpu(leaf):
            return result, "the model returns a tensor on the CPU"
    if not all(map(torch.equal, tensors, copies)):
        return result, "the model writes to an argument"
    if snapshot(objects, 8) != held:
        return result, "the cache keeps part of its state on the host"
    if state() != before:
        return result, tries + 1 if tries + 1 < TRIES else "each call changes the model's own attributes"
    return result, None


def snapshot(value: Any, depth: int = 1) -> Any:
    """What the host knows of `value`, down to `depth`: plain values, and where each tensor lies."""
    if isinstance(value, CONSTANTS):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape
    if depth and isinstance(value, dict):
        return tuple((key, snapshot(held, depth - 1)) for key, held in value.items())
    if depth and isinstance(value, list | tuple):
        return tuple(snapshot(held, depth - 1) for held in value)
    if depth and hasattr(value, "__dict__") and not callable(value):
        return id(value), snapshot(vars(value), depth)
    return id(value)


def _on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _dense(tensor: Tensor) -> Tensor:
    """With the strides that a graph's own copy will have, since a package is compiled for strides too."""
    if tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride():
        return tensor
    return tensor.contiguous()
