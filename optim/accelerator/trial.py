"""One run of a user's function on a model: how many steps it took, and what there is to compare."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, is_dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from optim.accelerator import pipelines
from optim.measure import tally
from optim.measure.fidelity import MAX_LATENT_ERROR, Fidelity, token_fidelity

FIDELITY_STEPS = 128
FIDELITY_CALLS = 8


@dataclass
class Trial:
    output: Any = None
    lengths: list[int] = field(default_factory=list)
    """The steps that each call of `generate` took."""
    pinned: Sequence[int] = ()
    """The lengths that a decoder-only model is held to."""
    choices: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    """The first tensor that the model returned in each of its first calls, outside `generate`."""

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def fidelity(self, reference: Trial) -> Fidelity:
        """Two replies part ways at their first different token, so `generate` is judged on its forced logits."""
        if reference.logits:
            if [step.shape for step in self.logits] != [step.shape for step in reference.logits]:
                return Fidelity(False, len(reference.logits))
            return token_fidelity(torch.cat(reference.logits), torch.cat(self.logits))
        ours, theirs = self._judged(), reference._judged()
        if not theirs:
            kind = type(reference.output).__name__
            raise ValueError(f"run must return the model's output, and a {kind} has nothing to compare.")
        error = max(map(_error, ours, theirs)) if len(ours) == len(theirs) else math.inf
        if not math.isfinite(error):
            return Fidelity(False, 1)
        return Fidelity(error <= MAX_LATENT_ERROR, 1, latent_error=error, psnr=_psnr(ours, theirs))

    def _judged(self) -> list[Any]:
        """Text is the model's output in print, where any change of a digit would count as wholly wrong."""
        values = list(_values(self.output))
        if not self.results or not any(isinstance(value, str | bytes) for value in values):
            return values
        return [*self.results, *(value for value in values if isinstance(value, Tensor) and value.ndim)]


def attempt(model: Any, run: Callable[[Any], Any], seed: int, forcing: Trial | None = None) -> Trial:
    """`run(model)` from `seed`. With `forcing`, `generate` records its logits and makes that trial's choices, or
    the likeliest where it has none."""
    trial = Trial()
    with watching(model, trial, forcing), seeded(seed), torch.no_grad():
        output = run(model)
        trial.output = list(output) if isinstance(output, Iterator) else output
    return trial


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The caller's own random state is put back afterwards."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def watching(model: Any, trial: Trial, forcing: Trial | None = None) -> Iterator[None]:
    """Enter the calls of `generate` in `trial`, and in the tally, even if a streaming caller makes them on a thread."""
    main: Any = pipelines.main(model)
    with ExitStack() as stack:
        if hasattr(main, "generation_config") and hasattr(main, "generate"):
            stack.enter_context(_replaced(main, "generate", _watched(main, trial, forcing)))
        if forcing is not None:
            stack.enter_context(_replaced(main, "forward", _recorded(main.forward, trial)))
        yield


@contextmanager
def _replaced(model: nn.Module, name: str, function: Callable[..., Any]) -> Iterator[None]:
    own = vars(model).get(name)
    vars(model)[name] = function
    try:
        yield
    finally:
        del vars(model)[name]
        if own is not None:
            vars(model)[name] = own


def _recorded(forward: Callable[..., Any], trial: Trial) -> Callable[..., Any]:
    @wraps(forward)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        first = next((value for value in _values(result) if isinstance(value, Tensor) and value.ndim), None)
        if first is not None and len(trial.results) < FIDELITY_CALLS:
            trial.results.append(first.detach().clone())
        return result

    return recorded


def _watched(model: Any, trial: Trial, forcing: Trial | None) -> Callable[..., Any]:
    generate, counted = model.generate, tally.current()

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        assert forcing is not None
        step = len(trial.choices)
        fits = step < len(forcing.choices) and len(forcing.choices[step]) == len(scores)
        trial.choices.append(forcing.choices[step] if fits else scores.argmax(-1, keepdim=True))
        if sum(map(len, trial.logits)) < FIDELITY_STEPS:
            trial.logits.append(scores.clone())
        return torch.full_like(scores, -1e9).scatter_(-1, trial.choices[-1], 0.0)

    @wraps(generate)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if forcing is not None:
            processors = sys.modules["transformers.generation.logits_process"].LogitsProcessorList
            kwargs["logits_processor"] = processors([*(kwargs.get("logits_processor") or ()), force])
        if len(trial.lengths) < len(trial.pinned) and not model.config.is_encoder_decoder:
            kwargs.pop("max_length", None)
            kwargs["min_new_tokens"] = kwargs["max_new_tokens"] = trial.pinned[len(trial.lengths)]
        with counted.active() if counted else nullcontext():
            result = generate(*args, **kwargs)
        prompt = kwargs.get("input_ids", kwargs.get("inputs", args[0] if args else None))
        given = 0 if prompt is None or model.config.is_encoder_decoder else prompt.shape[1]
        trial.lengths.append((result["sequences"] if isinstance(result, Mapping) else result).shape[-1] - given)
        return result

    return watched


def _values(output: Any) -> Iterator[Tensor | str | bytes]:
    """Tensors, arrays, pictures, numbers and text, however they are nested."""
    if isinstance(output, Tensor | str | bytes):
        yield output
    elif isinstance(output, int | float):
        yield torch.tensor(output)
    elif hasattr(output, "__array_interface__"):
        array = sys.modules["numpy"].array(output)
        yield from [torch.from_numpy(array)] if array.dtype.kind in "biufc" else _values(array.tolist())
    elif is_dataclass(output) and not isinstance(output, Mapping):
        yield from _values([getattr(output, each.name) for each in fields(output)])
    elif isinstance(output, Mapping | Sequence):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _values(part)


def _psnr(found: list[Any], expected: list[Any]) -> float | None:
    """Of the pictures among the values: those with three channels, of bytes or of floats from 0 to 1."""
    squares = []
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, Tensor) and theirs.ndim > 2 and 3 in (theirs.shape[-1], theirs.shape[-3]):
            if theirs.dtype == torch.uint8:
                squares.append((ours / 255 - theirs / 255).square().mean().item())
            elif theirs.is_floating_point() and torch.equal(theirs, theirs.clamp(0, 1)):
                squares.append((ours.float() - theirs.float()).square().mean().item())
    return -10 * math.log10(sum(squares) / len(squares)) if any(squares) else None


def _error(found: Any, expected: Any) -> float:
    """Relative for measurements, pixels and samples. For labels and text, the share that differs."""
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        return float(type(found) is not type(expected) or found != expected)
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype in (torch.int32, torch.int64, torch.bool):
        return (found != expected).sum().item() / max(1, expected.numel())
    wide = torch.complex128 if expected.is_complex() else torch.float64
    ours, theirs = found.to(wide), expected.to(wide)
    alike = (ours == theirs) | (ours.isnan() & theirs.isnan())  # a banned token is -inf in both
    size = torch.where(theirs.isfinite(), theirs, 0).norm().clamp_min(1e-30)
    error = (torch.where(alike, 0, ours - theirs).norm() / size).item()
    return math.inf if math.isnan(error) else error
