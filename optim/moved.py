"""Released import paths and names, which go on working from where the code now lives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar, cast

# Each released module, and the modules that now hold its names.
MODULES = {
    "ab": "measure.ab",
    "compiler": "aot.compiler aot.tracing",
    "cuda_graph": "graphs.driver",
    "decoder": "layers.decoder",
    "fidelity": "measure.fidelity",
    "fingerprint": "aot.key",
    "fused_decoder": "fusion.decoder fusion.verify",
    "fused_prefill": "fusion.prefill",
    "fused_stock": "fusion.stock fusion.verify",
    "graphs": "graphs.graphed",
    "kernels.add_norm": "kernels.decode.add_norm",
    "kernels.add_norm_reference": "kernels.decode.add_norm_reference",
    "kernels.attention": "kernels.decode.attention",
    "kernels.causal": "kernels.codec.gpu",
    "kernels.causal_reference": "kernels.codec.reference",
    "kernels.dit": "kernels.dit.gpu",
    "kernels.dit_reference": "kernels.dit.reference",
    "kernels.gpu": "kernels.decode.gpu",
    "kernels.lookup": "kernels.decode.lookup",
    "kernels.matvec": "kernels.decode.matvec",
    "kernels.reference": "kernels.decode.reference",
    "kernels.sampler": "kernels.decode.sampler",
    "layers.batched": "batching.decoder",
    "loader": "aot.loader",
    "quantise": "quantisation.weight_only",
    "residual": "fusion.residual",
    "rope": "layers.rope",
    "rows": "layers.embeddings",
    "sampling": "layers.sampling",
    "store": "aot.store",
    "tally": "measure.tally",
    "w8a8": "quantisation.w8a8",
}
NAMES = {
    "LAYER_TOLERANCE": "TOLERANCE",
    "chained_restrain": "chained_penalties",
    "chained_turn_rows": "chained_rotary_prefill",
    "load_turn": "load_rotary",
    "restrain": "apply_penalties",
    "turn_head": "rotary_head",
    "turn_rows": "rotary_prefill",
}


F = TypeVar("F", bound=Callable[..., Any])


def renamed(**released: str) -> Callable[[F], F]:
    """Lets a function take each released keyword for the parameter that it is now."""

    def decorate(function: F) -> F:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **{released.get(name, name): value for name, value in kwargs.items()})

        vars(call)["released"] = released
        return cast(F, call)

    return decorate


class Moved:
    """An import hook for one package's tables. That of `optim` comes last, so it gets only modules without a file."""

    def __init__(self, package: str, modules: Mapping[str, str], names: Mapping[str, str]) -> None:
        self.homes = {
            f"{package}.{old}": [new if new.startswith("optim.") else f"{package}.{new}" for new in homes.split()]
            for old, homes in modules.items()
        }
        self.names = names

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in self.homes else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        held = [name for home in self.homes[path] for name in vars(import_module(home)) if not name.startswith("__")]
        for name in (*held, *self.names):
            if f"{path}.{name}" not in self.homes and (found := self.locate(path, name)):
                vars(module)[name] = getattr(*found)
        vars(module)["__getattr__"] = self.getter(path)

    def locate(self, module: str, name: str) -> tuple[ModuleType, str] | None:
        """The module that now holds a released name, and what it is called there."""
        for home in map(import_module, self.homes.get(module, ())):
            for called in (name, *self.names.get(name, "").split()):
                if called in vars(home):
                    return home, called
        return None

    def getter(self, module: str) -> Callable[[str], Any]:
        """The `__getattr__` of a released module. One that still has a file sets this itself."""

        def get(name: str) -> Any:
            if f"{module}.{name}" in self.homes:
                return import_module(f"{module}.{name}")
            if not name.startswith("__") and (found := self.locate(module, name)):
                return getattr(*found)
            raise AttributeError(f"module {module!r} has no attribute {name!r}")

        return get


class _Alias(ModuleType):
    """Setting a name sets it where it lives, so that patching a released module still has its effect."""

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("__") or isinstance(value, _Alias)
        if not own and (found := self.__spec__.loader.locate(self.__name__, name)):  # type: ignore[union-attr]
            setattr(found[0], found[1], value)
        super().__setattr__(name, value)


MOVED = Moved("optim", MODULES, NAMES)
sys.meta_path.append(MOVED)
