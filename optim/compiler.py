"""The `aoti` switch: compile one repeated block ahead of time, and run every layer through that package.

The block's weights are inputs of the package. So it holds none, loads once for any number of layers,
and needs no rebinding that a CUDA graph could miss.
"""

from __future__ import annotations

import inspect
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim import hardware, tally
from optim.clone import M, clone
from optim.store import Store, Target, digest

log = logging.getLogger(__name__)

INDUCTOR = {
    "emulate_precision_casts": True,  # round BF16 where eager code does
    "cpp.vec_isa_ok": True,  # trust the CPU's flags: proving each one with a trial build takes many seconds
}


@dataclass
class _Runner:
    run: Callable[[list[Tensor]], Any]
    recorded: tally.Tally


class CompiledBlock(nn.Module):
    """Runs `block` through the package for the arguments at hand, which is loaded or compiled on first use.

    AOTI checks no shapes and freezes Python values, so each distinct signature gets a package of its own.
    If there is none to be had, the block runs as it is and the tally says why.
    """

    def __init__(self, block: nn.Module, store: Store, runners: dict[Any, _Runner | str]) -> None:
        super().__init__()
        self.block, self.store, self.runners = block, store, runners
        weights = {**dict(block.named_parameters()), **dict(block.named_buffers())}
        self.names, self.weights = list(weights), [weight.detach() for weight in weights.values()]
        self.structure = digest(self.names, _signature(self.weights), [_settings(part) for part in block.modules()])

    def forward(self, *args: Any) -> Any:
        key = (self.structure, _signature(args))
        if key not in self.runners:
            self.runners[key] = self._obtain(digest(key), args)
        runner = self.runners[key]
        if isinstance(runner, str):
            tally.skip("aoti", runner)
            return self.block(*args)
        tally.repeat(runner.recorded)
        return runner.run([*self.weights, *(arg for arg in args if isinstance(arg, Tensor))])

    def _obtain(self, signature: str, args: tuple[Any, ...]) -> _Runner | str:
        device = self.weights[0].device
        name = f"{type(self.block).__name__}-{signature}"
        sources = frozenset(inspect.getfile(type(part)) for part in self.block.modules())
        target = Target(hardware.architecture(device), str(torch.__version__), _code_version(sources))
        recorded = tally.Tally()
        try:
            package = self.store.find(name, target)
            if package is None:
                if reason := hardware.aoti_obstacle(device):
                    return reason
                with tally.setup("compile") as cost:
                    package = self.store.add(name, target, lambda path: self._compile(args, path))
                recorded.used.add(cost)
            with tally.setup("load") as cost:
                run = _load(package.path)
        except Exception as error:
            log.exception("AOTI failed for %s", name)
            return f"{type(self.block).__name__} did not compile or load ({tally.summary(error)})"
        recorded.used.add(cost)
        recorded.counts = Counter({**package.counts, "aoti": 1})
        return _Runner(run, recorded)

    def _compile(self, args: tuple[Any, ...], path: Path) -> dict[str, int]:
        from torch._inductor import aoti_compile_and_package

        # Copies, because compiling may run kernels that write to their inputs, and one of those is a live cache.
        examples = [*self.weights, *(arg.clone() for arg in args if isinstance(arg, Tensor))]
        with torch.no_grad(), tally.aside() as traced, warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated parts
            program = torch.export.export(_Weightless(self.block, self.names, args), tuple(examples), strict=False)
            aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(INDUCTOR))
        return dict(traced.counts)


class _Weightless(nn.Module):
    """`block` as a function of tensors alone: its weights, then its tensor arguments."""

    def __init__(self, block: nn.Module, names: list[str], args: tuple[Any, ...]) -> None:
        super().__init__()

        def call(tensors: Sequence[Tensor]) -> Any:
            given = iter(tensors[len(names) :])
            filled = tuple(next(given) if isinstance(arg, Tensor) else arg for arg in args)
            return torch.func.functional_call(block, dict(zip(names, tensors, strict=False)), filled)

        self.call = call

    def forward(self, *tensors: Tensor) -> Any:
        return self.call(tensors)


def aoti(model: M, blocks: str = "layers", store: Store | None = None) -> M:
    """A clone of `model` in which the members of every `nn.ModuleList` called `blocks` run compiled.

    Apply it last, once the model is on its device.
    """
    store = store or Store()
    runners: dict[Any, _Runner | str] = {}

    def compiled(name: str, module: nn.Module) -> nn.Module | None:
        if isinstance(module, nn.ModuleList) and f".{name}".endswith(f".{blocks}"):
            return nn.ModuleList(CompiledBlock(block, store, runners) for block in module)
        return None

    result = clone(model, compiled)
    if not any(isinstance(module, CompiledBlock) for module in result.modules()):
        raise ValueError(f"aoti found no nn.ModuleList called {blocks!r} in {type(model).__name__}.")
    return result


def _load(path: Path) -> Callable[[list[Tensor]], Any]:
    # This is what `aoti_load_package` wraps. The wrapper spends seconds importing Inductor and probing the C++
    # compiler, and then parses JSON on every call. Single-threaded, because the default runner polls CUDA events,
    # which is illegal during capture.
    single_threaded, runners, any_device = True, 1, -1
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", single_threaded, runners, any_device)
    structure = pytree.treespec_loads(loader.get_call_spec()[1])
    return lambda tensors: pytree.tree_unflatten(loader.boxed_run(tensors), structure)


def _signature(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple((v.shape, v.stride(), v.dtype, v.device.type) if isinstance(v, Tensor) else v for v in values)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """The Python values that tracing `module` would freeze."""
    plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | tuple)}
    return type(module).__qualname__, sorted(plain.items())


@cache
def _code_version(sources: frozenset[str]) -> str:
    """A digest of the files that define a block, and of this library's that it may call into."""
    here = Path(__file__).parent
    traced = [here / name for name in ("compiler.py", "decoder.py", "rope.py")] + [*here.glob("kernels/*.py")]
    return digest(sorted({digest(path.read_bytes()) for path in (*traced, *map(Path, sources))}))
