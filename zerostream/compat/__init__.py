"""What exists only for programs written against earlier releases. Importing this installs the hook that serves them."""

from __future__ import annotations

import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any

from zerostream.compat.paths import EXTENDED, MODULES, NAMES

if TYPE_CHECKING:
    from optim.moved import Moved


@cache
def _moved() -> Moved:
    """Put off until a released name is asked for, as importing `optim` imports torch."""
    from optim.moved import Moved

    return Moved("zerostream", MODULES | EXTENDED, NAMES)


class _ExtendingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = _moved().getter(module.__name__)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "zerostream":
            return None
        if module in EXTENDED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _ExtendingLoader(name, spec.origin)
            return spec
        return _moved().find_spec(name) if module in MODULES else None


sys.meta_path.insert(0, _Finder())
