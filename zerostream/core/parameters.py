"""A workload's parameters, as one typed model from which its flags, its endpoints and its first checks follow."""

from __future__ import annotations

import inspect
import os
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar, get_args, get_type_hints

from optim import Sampling
from zerostream.core.errors import RequestError
from zerostream.core.requests import check_size

P = ParamSpec("P")
R = TypeVar("R")


class Input(Enum):
    OPEN = "open"
    """In place of a parameter's value: it will come in pieces, through the handle's `send`."""
    END = "end"
    """Sent after the last piece."""


OPEN, END = Input.OPEN, Input.END


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    """The annotation, less `None`."""
    default: Any
    kw_only: bool
    help: str
    what: str
    """What a message calls it."""
    limit: int | None
    choices: tuple[str, ...] | None
    streamed: bool
    flag: Mapping[str, Any] | None


def parameter(
    help: str,
    default: Any = None,
    *,
    what: str | None = None,
    limit: int | None = None,
    choices: tuple[str, ...] | None = None,
    streamed: bool = False,
    kw_only: bool = False,
    flag: bool = True,
    **argparse: Any,
) -> Any:
    """A field. `limit` is the most characters that are even looked at; a `streamed` one may be `OPEN`.

    A field that is added after a release is `kw_only`, which puts it last among an endpoint's arguments.
    """
    about = {"help": help, "what": what, "limit": limit, "choices": choices, "streamed": streamed}
    return field(default=default, kw_only=kw_only, metadata={**about, "flag": argparse if flag else None})


class Parameters:
    """The base of a frozen dataclass.

    Creating one checks each value's type and size, which costs nothing. The workload's `check` does the rest.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for each in describe(type(self)):
            value = getattr(self, each.name)
            if value is None:
                object.__setattr__(self, each.name, None if each.default is MISSING else each.default)
            elif each.type is Path and isinstance(value, str | os.PathLike):
                object.__setattr__(self, each.name, Path(value) if value else None)
            elif not (each.streamed and value is OPEN):
                _check(each, value)


def describe(parameters: type[Parameters]) -> tuple[Parameter, ...]:
    return _describe(parameters)  # type: ignore[arg-type]  # mypy does not see that a class is hashable


@cache
def _describe(parameters: type[Parameters]) -> tuple[Parameter, ...]:
    hints, found = get_type_hints(parameters), []
    for each in fields(parameters):
        hint = hints[each.name]
        kind = next(part for part in get_args(hint) if part is not NoneType) if isinstance(hint, UnionType) else hint
        about = {**each.metadata, "what": each.metadata["what"] or each.name.replace("_", " ")}
        found.append(Parameter(each.name, kind, each.default, each.kw_only is True, **about))
    return tuple(found)


def request_method(parameters: Callable[P, Parameters], returns: type[R]) -> Callable[Concatenate[Any, P], R]:
    """A workload's `request`: it has the fields as its arguments, documents them, and calls the workload's `check`."""

    def request(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.check(parameters(*args, **kwargs))

    model: Any = parameters
    own, hints = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), get_type_hints(parameters)
    taken = [each.replace(annotation=hints[name]) for name, each in inspect.signature(parameters).parameters.items()]
    lines = "".join(f"\n    {each.name}: {each.help}" for each in describe(model))
    request.__doc__ = f"Check the input.\n\nArgs:{lines}"
    request.__signature__ = inspect.Signature([own, *taken], return_annotation=returns)  # type: ignore[attr-defined]
    return request


def add_flags(parser: ArgumentParser, parameters: type[Parameters]) -> None:
    """The first field is the command's argument, and each of the others is a flag."""
    for index, each in enumerate(describe(parameters)):
        if each.flag is None:
            continue
        settings: dict[str, Any] = {"help": each.help.replace("%", "%%")}
        if each.type is bool:
            settings["action"] = "store_true"
        elif each.type in (int, float, Path):
            settings["type"] = each.type
        if each.choices:
            settings |= {"choices": each.choices, "default": each.default}
        parser.add_argument(f"--{each.name.replace('_', '-')}" if index else each.name, **settings | dict(each.flag))


def _check(each: Parameter, value: object) -> None:
    wanted = None
    if each.type is str and not isinstance(value, str):
        wanted = "a string"
    elif each.type in (int, float) and not isinstance(value, int | float):
        wanted = "a whole number" if each.type is int else "a number"
    elif each.type is bool and value not in (False, True):
        wanted = "true or false"
    elif each.type is Path and isinstance(value, int | float | bytes | list | dict):
        wanted = "a file"
    if wanted:
        raise RequestError(f"The {each.what} must be {wanted}, not {type(value).__name__}.")
    if isinstance(value, int) and value.bit_length() > 1000:  # no float holds it, and no message could quote it
        raise RequestError(f"The {each.what} has far too many digits.")
    if each.limit is not None and isinstance(value, str):
        check_size(value, each.what, each.limit)
    if each.choices and value not in each.choices:
        raise RequestError(f"The {each.what} must be {' or '.join(each.choices)}, not {str(value)[:40]!r}.")


# The fields that several workloads share.


def seed_parameter() -> Any:
    return parameter("Makes the result repeatable. The default is a random one, given in the receipt.", flag=False)


def path_parameter() -> Any:
    help = "Which kernels run it: single (fastest alone), batched (shares steps with other streams) or auto."
    return parameter(help, "auto", choices=("auto", "single", "batched"), kw_only=True)


def salt_parameter() -> Any:
    help = "Share cached prompts only with requests that give the same string."
    return parameter(help, "", limit=1000, kw_only=True, flag=False)


def sampling_parameter(name: str) -> Any:
    help, metavar = {
        "temperature": ("0 is greedy.", "T"),
        "top_k": ("Draw from this many of the likeliest tokens; 0 cuts nothing.", "K"),
        "top_p": ("Draw from the likeliest tokens that make up this share; 1 cuts nothing.", "P"),
        "repetition_penalty": ("Above 1 discourages tokens that have appeared.", "R"),
    }[name]
    return parameter(f"{help} The default is the model's own.", metavar=metavar)


def sampling_of(given: Parameters) -> dict[str, Any]:
    return {each.name: getattr(given, each.name) for each in fields(Sampling)}


@dataclass(frozen=True)
class SamplingParameters(Parameters):
    """The four alone, for a workload that writes its own flags."""

    prompt: str | None = parameter("", flag=False)
    temperature: float | None = sampling_parameter("temperature")
    top_k: int | None = sampling_parameter("top_k")
    top_p: float | None = sampling_parameter("top_p")
    repetition_penalty: float | None = sampling_parameter("repetition_penalty")
