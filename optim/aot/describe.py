"""Python values and the code that they reach, as data that is equal in every process and on every machine.

Code is of three kinds. torch, the standard library and this library are *given*: the key has their versions.
An *installed* package is known by its version and by the files of its classes, since its globals hold caches and
facts about the machine. All other code is the user's *own*, and is followed through every global that it reads.
"""

from __future__ import annotations

import dis
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, cached_property, partial, partialmethod
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from optim.aot.store import digest

CONSTANTS = (type(None), int, float, str, torch.dtype, torch.device, Enum)
"""The Python values that mean the same in every process."""

MAX_VALUES, MAX_ELEMENTS = 100_000, 2**22
"""Beyond this many Python values, or elements of tensors that would be baked in, a block is not worth describing."""

_GIVEN = {"torch", "optim", *sys.stdlib_module_names} - {"__main__"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# Where a config was read from changes nothing, and differs between the machine that builds and the one that runs.
_IGNORED = {"_name_or_path", "_commit_hash", *vars(nn.Module())} - {"training"}
_NEVER_RUN = {"__init__", "__module__", "__doc__", "__dict__", "__weakref__", "_abc_impl"}
_STARTED = time.time()


class Indescribable(ValueError):
    """The message completes the sentence "The block ..."."""


class Description:
    """Call it with a value. `complete` turns false once it has met something whose behaviour it cannot see.

    The modules in `inside` have their tensors passed to the package. Any other tensor is baked in, so its values count.
    """

    def __init__(self, inside: Iterable[nn.Module] = ()) -> None:
        self.complete = True
        self._seen: dict[int, tuple[int, Any]] = {id(part): (index, part) for index, part in enumerate(inside)}
        self._values = self._elements = 0

    def __call__(self, value: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise Indescribable(f"holds more than {MAX_VALUES:,} Python values")
        if isinstance(value, (*CONSTANTS, bytes, complex)):
            return repr(value)
        if type(value) is tuple:  # which equal tuples are one object is an accident, so they are never "seen"
            return tuple(map(self, value))
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._describe(value)

    def fields(self, held: Mapping[str, Any]) -> list[Any]:
        return [(key, self(held[key])) for key in sorted(held, key=str) if key not in _IGNORED]

    def hooks(self, part: nn.Module) -> list[Any]:
        return [[self(hook) for hook in vars(part)[table].values()] for table in _HOOKS]

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if kind is list:
            return list(map(self, value))
        if kind is dict:
            return "dict", self(tuple(value.items()))
        if kind in (set, frozenset):
            return "set", sorted(map(self, sorted(value, key=repr)), key=repr)
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            self.complete &= _origin(value.__name__) == "given"  # held, so there is no telling what is read from it
            return self._module(value, ())
        if kind is MethodType:
            return self((value.__func__, value.__self__))
        if kind in (staticmethod, classmethod):
            return self(value.__func__)
        if kind is property:
            return self(value.fget)
        if kind is cached_property:
            return self(value.func)
        if kind in (partial, partialmethod):
            return "partial", self((value.func, value.args, value.keywords))
        if kind is BuiltinFunctionType or kind.__name__.endswith("_descriptor"):
            owner = getattr(value, "__self__", None)
            return getattr(value, "__module__", None), value.__qualname__, self(owner)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind, held = self(type(value)), getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            return kind, self.fields(held), self.hooks(value), self((value._parameters, value._buffers, value._modules))
        if type(value).__module__.startswith("triton.") and "fn" in held:  # the rest of a kernel is its caches
            return kind, self((held["fn"], held.get("configs"), held.get("values")))
        if "__wrapped__" in held and type(value).__module__ == "functools":
            return kind, self(held["__wrapped__"])
        try:  # pickling's view of an object reaches slots, arrays and the state of extension types
            reduced = value.__reduce_ex__(2)
        except Exception:
            reduced = getattr(value, "__qualname__", "")
        if isinstance(reduced, str):
            self.complete = False
            return kind, reduced
        _, arguments, state, *items = (*reduced, None, None, None)[:5]
        described = self.fields(state) if type(state) is dict else self(state)
        return kind, self(arguments), described, [self(tuple(some or ())) for some in items]

    def _tensor(self, tensor: Tensor) -> Any:
        self._elements += tensor.numel()
        if self._elements > MAX_ELEMENTS:
            raise Indescribable("reaches large tensors that are not its parameters, buffers or attributes")
        data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return tuple(tensor.shape), tensor.dtype, tensor.device.type, hashlib.sha256(data).hexdigest()

    def _function(self, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        home = scope.get("__name__", "")
        bound = self((function.__defaults__, function.__kwdefaults__, tuple(_contents(function.__closure__))))
        if _origin(home) != "own":
            return self._version(home), function.__qualname__, bound
        read, attributes, imports = _names(code)
        self.complete &= all(_origin(name) == "given" for name in imports) and not read & {"globals", "eval"}
        # Bytecode differs between Pythons, so it stands in only where a file and a line do not single out the code.
        source = file_digest(code.co_filename)
        text = (source, code.co_firstlineno) if source and code.co_name != "<lambda>" else _bytecode(code)
        found = [(name, self._attribute(scope[name], attributes)) for name in sorted(read & scope.keys())]
        return text, code.co_name, bound, self.fields(vars(function)), found

    def _class(self, kind: type) -> Any:
        origin, home = _origin(kind.__module__), sys.modules.get(kind.__module__)
        source = None if origin == "given" else file_digest(getattr(home, "__file__", None) or "")
        if origin == "own":
            held = {name: member for name, member in vars(kind).items() if _may_run(name, member)}
            return source, kind.__qualname__, self.fields(held), self(kind.__bases__)
        patches = self._patches(vars(kind)), self._patches(vars(home) if home and origin == "installed" else {})
        bases = tuple(base for base in kind.__bases__ if origin == "installed" or base is nn.Module)
        return self._version(kind.__module__), source, kind.__qualname__, patches, self(bases)

    def _attribute(self, value: Any, names: frozenset[str], within: tuple[ModuleType, ...] = ()) -> Any:
        """A global. Of a module, only the `names` that the code mentions are read."""
        if not isinstance(value, ModuleType):
            return self(value)
        return None if value in within else self._module(value, names, within)

    def _module(self, module: ModuleType, names: Iterable[str], within: tuple[ModuleType, ...] = ()) -> Any:
        held = vars(module)
        read = {name: held[name] for name in sorted(names) if name in held and not name.startswith("__")}
        if _origin(module.__name__) != "own":
            return self._version(module.__name__), self._patches(read)
        plain = {name: value for name, value in held.items() if isinstance(value, CONSTANTS) and name[:2] != "__"}
        found = [(name, self._attribute(value, frozenset(names), (*within, module))) for name, value in read.items()]
        return file_digest(held.get("__file__") or ""), self.fields(plain), found

    def _patches(self, held: Mapping[str, Any]) -> list[Any]:
        """The functions that the user has put into someone else's class or module."""
        functions = ((name, value) for name, value in held.items() if type(value) is FunctionType)
        return self.fields({name: value for name, value in functions if _is_own(value) and name != "__init__"})

    def _version(self, module: str) -> tuple[str, str | None]:
        package = module.partition(".")[0]
        if _origin(module) == "given":
            return (module if package in ("torch", "optim") else package), None
        self.complete = False
        return module, str(getattr(sys.modules.get(package), "__version__", None))


def file_digest(path: str) -> str | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _file_digest(path, status.st_mtime, status.st_size)


@cache
def _file_digest(path: str, modified: float, size: int) -> str:
    with open(path, "rb") as file:
        text = hashlib.sha256(file.read()).hexdigest()
    # A file edited under a running process may not be what that process runs, so no other may use its packages.
    return digest(text, _STARTED if _STARTED < modified <= time.time() else None)


def _origin(module: str | None) -> str:
    package = (module or "").partition(".")[0]
    if package in _GIVEN:
        return "given"
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    installed = "site-packages" in file or "dist-packages" in file
    # The application is followed wherever it lies, so that a checkout and an installation agree.
    return "installed" if installed and package not in ("zerostream", "__main__") else "own"


def _is_own(function: FunctionType) -> bool:
    """Methods that `dataclass` and `namedtuple` generate belong to nobody."""
    generated = function.__code__.co_filename.startswith("<") and function.__name__.lstrip("_") != function.__name__
    return not generated and _origin(function.__globals__.get("__name__")) == "own"


def _may_run(name: str, member: object) -> bool:
    """Whether a member of a class can affect a trace. Python's own entries vary with its version."""
    if name.startswith("__"):
        return name not in _NEVER_RUN and type(member) is FunctionType and _is_own(_unwrapped(member))
    return name not in _NEVER_RUN


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.__wrapped__) if type(vars(function).get("__wrapped__")) is FunctionType else function


def _contents(cells: tuple[CellType, ...] | None) -> Iterator[Any]:
    for cell in cells or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None


@cache
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that `code` and the functions inside it read, all the names that they mention, and their imports."""
    steps = list(dis.get_instructions(code))
    read = frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    imports = frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME")
    mentioned = frozenset(code.co_names)
    for inner in (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        read, mentioned, imports = read | inner[0], mentioned | inner[1], imports | inner[2]
    return read, mentioned, imports


def _bytecode(code: CodeType) -> Any:
    constants = [_bytecode(held) if isinstance(held, CodeType) else Description()(held) for held in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants
