"""Anyone's model or pipeline, and a function that runs it, as a workload. One step is one whole call of it."""

from __future__ import annotations

import base64
import inspect
import io
import wave
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, make_dataclass, replace
from pathlib import Path
from types import MethodType
from typing import Any, ClassVar, get_type_hints

import numpy as np
import torch

from optim import Accelerator, Options, Store, hardware
from optim.accelerator import pipelines
from optim.accelerator.trial import Trial, attempt, seeded, watching
from optim.clone import moved
from optim.measure import tally
from optim.measure.fidelity import Fidelity
from optim.measure.rounds import component_notes
from zerostream.core.engine import Engine, Trace
from zerostream.core.errors import RequestError
from zerostream.core.events import Chunk, Ending, Step
from zerostream.core.parameters import Parameters, parameter, request_method, seed_parameter
from zerostream.core.requests import Request, checked_count, checked_seed, checked_text
from zerostream.core.workload import Workload

TYPES = (str, int, float, bool, Path)
RESERVED = ("use", "a", "b", "budget", "exhaustive", "seed")
"""The endpoints' own arguments."""
MAX_CHARACTERS = 20_000
TIMED_CALLS = 32


@dataclass(frozen=True, kw_only=True)
class OwnRequest(Request):
    arguments: dict[str, Any]
    steady: bool = False


@dataclass(frozen=True)
class OwnChunk(Chunk):
    text: str
    """Text, or a picture or a sound as a data URL."""


@dataclass(frozen=True)
class OwnTrace(Trace):
    trial: Trial | None
    """None if the function cannot run the model in this precision."""
    recast: bool = False


class OwnModel(Workload):
    name, step_name, step_functions, fidelity_steps = "model", "call", (), 1
    inapplicable: ClassVar = {"predictor_graph": "applies only to a speech model's code predictor"}
    off_by_default: ClassVar = {"aoti": "Its first use waits a minute or more for the compiler."}
    steady_note = "Whole calls are timed. A decoder-only model's replies are held to one length for that."
    weights = "given"

    def __init__(self, model: Any, run: Callable[..., Any], seconds: float = 60) -> None:
        self.network, self.run, self.seconds = Accelerator(model).model, run, seconds
        self.model = type(model).__name__
        self.dtype = next(pipelines.main(model).parameters(), torch.empty(0)).dtype
        if self.dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"The page runs a model in bfloat16 or float32, and this one is {self.dtype}.")
        if pipelines.comes_from(pipelines.main(model), "diffusers"):
            vars(self)["extras"] = ("fp8_attention",)
        vars(self)["parameters"] = parameters = _parameters(run)
        self.request = MethodType(request_method(parameters, OwnRequest), self)

    def check(self, given: Any) -> OwnRequest:
        arguments = asdict(given)
        seed = checked_seed(arguments.pop("seed"))
        for name, kind in _inputs(self.run).items():
            if arguments[name] is None and kind.default is not None:
                raise RequestError(f"The {name.replace('_', ' ')} is missing.")
            if kind.annotation is int and arguments[name] is not None:
                arguments[name] = checked_count(arguments[name], f"The {name.replace('_', ' ')}", -(2**53))
            if kind.annotation is str and kind.default not in ("", None):
                arguments[name] = checked_text(arguments[name], name.replace("_", " "), MAX_CHARACTERS)
        return OwnRequest(seed=seed, max_steps=TIMED_CALLS, arguments=arguments)

    def steady(self, request: OwnRequest) -> OwnRequest:
        return replace(request, steady=True)

    def load(self) -> None:
        """It was given loaded."""

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> Engine:
        model = pipelines.rebuilt(self.network, lambda _, part: moved(part, device))
        if "device" in vars(model) and not isinstance(model, torch.nn.Module):  # where transformers sends the inputs
            model.device = device
        for part in pipelines.components(model).values() if dtype != self.dtype else ():  # for a BF16 floor
            for weight in part.parameters():
                weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
        return OwnEngine(Accelerator(model, store), self.run, recast=dtype != self.dtype)

    def join(self, chunks: Sequence[OwnChunk]) -> str:
        """Text adds up, and a later picture or sound replaces an earlier one."""
        pieces = [chunk.text for chunk in chunks if chunk.text]
        return pieces[-1] if pieces and pieces[-1].startswith(MEDIA) else "".join(pieces)

    def example(self) -> Request:
        defaults = {name: each.default for name, each in _inputs(self.run).items() if each.default is not each.empty}
        return OwnRequest(seed=0, max_steps=TIMED_CALLS, arguments=defaults)

    def gpu_seconds(self, request: Any, options: Options) -> float:
        return self.seconds


class OwnEngine(Engine):
    def __init__(self, accelerator: Accelerator[Any], run: Callable[..., Any], recast: bool) -> None:
        self.accelerator, self.run, self.recast = accelerator, run, recast
        self.timed: tuple[Any, list[int]] = None, []
        """The input that is being timed, and the lengths of its first replies."""

    def stream(self, request: OwnRequest, options: Options) -> Generator[Step | Chunk, None, Ending]:
        model, given = self.accelerator.under(options), (request.seed, request.arguments)
        if request.steady:
            yield from (Step(), OwnChunk(0, ""))
        for _ in range(request.max_steps if request.fixed_length else 1):
            trial = Trial(pinned=self.timed[1] if request.fixed_length and self.timed[0] == given else ())
            with watching(model, trial), seeded(request.seed):
                result = self.run(model, **request.arguments)
                for piece in result if isinstance(result, Iterator) else [result]:
                    if not request.fixed_length:
                        yield OwnChunk(0, _shown(piece))
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            if request.fixed_length:
                self.timed = given, trial.lengths
            yield from (Step(), OwnChunk(1, ""))
        details = {"tokens": trial.tokens, "components": component_notes(tally.current() or tally.Tally())}
        return Ending("returned", {name: value for name, value in details.items() if value})

    def trace(self, request: OwnRequest, options: Options, forced: Any = None) -> Trace:
        model, trial = self.accelerator.under(options), None
        try:
            forcing = forced.trial if forced else Trial()
            trial = attempt(model, lambda model: self.run(model, **request.arguments), request.seed, forcing)
        except Exception as error:
            if not self.recast or hardware.out_of_memory(error):
                raise
        return OwnTrace(torch.empty(0), torch.empty(0), trial, self.recast)

    def fidelity(self, reference: Any, candidate: Any) -> Any:
        found: Fidelity | None = reference.trial and candidate.trial and candidate.trial.fidelity(reference.trial)
        # A seed can draw other noise in another dtype, and the distance between two pictures is no floor.
        return None if found and (reference.recast or candidate.recast) and not found.acceptable else found


MEDIA = ("data:image/png;base64,", "data:audio/wav;base64,")


def _shown(output: Any) -> str:
    file = io.BytesIO()
    if hasattr(output, "save") and hasattr(output, "getbands"):  # a PIL image
        output.save(file, "PNG")
        return MEDIA[0] + base64.b64encode(file.getvalue()).decode()
    if isinstance(output, tuple) and [type(part) for part in output] == [int, np.ndarray]:
        rate, samples = output
        with wave.open(file, "wb") as sound:
            sound.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
            whole = samples if samples.dtype == np.int16 else (samples.clip(-1, 1) * 32767).round()
            sound.writeframes(whole.astype("<i2").tobytes())
        return MEDIA[1] + base64.b64encode(file.getvalue()).decode()
    return str(output)


def _inputs(run: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The arguments after the model. One without an annotation has its default's type, or else is text."""
    hints, found = get_type_hints(run), {}
    for each in list(inspect.signature(run).parameters.values())[1:]:
        kind = hints.get(each.name, str if each.default in (each.empty, None) else type(each.default))
        if kind not in TYPES or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"The page has no field for {each}: use a named str, int, float, bool or pathlib.Path.")
        if each.name in RESERVED:
            raise TypeError(f"The page uses the name {each.name!r} itself, so give that argument another.")
        found[each.name] = each.replace(annotation=kind)
    return found


def _parameters(run: Callable[..., Any]) -> Any:
    fields: list[Any] = [
        (
            name,
            each.annotation | None,
            parameter("", None if each.default is each.empty else each.default, limit=MAX_CHARACTERS),
        )
        for name, each in _inputs(run).items()
    ]
    fields.append(("seed", int | None, seed_parameter()))
    return make_dataclass("OwnParameters", fields, bases=(Parameters,), frozen=True)
