"""The contract between a workload and the worker.

A `Workload` lives in the web process: it checks requests and holds weights on the host.
Its `Engine` lives in the worker: it owns GPU state, and turns one request at a time into chunks.
"""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from optim import Options, Sampling, Store
from zerostream.errors import RequestError
from zerostream.fidelity import Fidelity, Score, token_fidelity

MAX_SEED = 2**53 - 1  # what a browser's numbers hold exactly


@dataclass(frozen=True, kw_only=True)
class Request:
    """Checked input. It is plain data, because it is pickled on its way to the GPU."""

    seed: int
    max_steps: int
    fixed_length: bool = False
    """Take exactly `max_steps`, never drawing the end token. For timing."""


@dataclass(frozen=True)
class Chunk:
    """A piece of output, as plain data."""

    steps: int


class Step:
    """Yielded once for each step taken. It is where the clock is read, and where a run can be cancelled."""


@dataclass(frozen=True)
class Ending:
    stop_reason: str
    details: dict[str, Any] = field(default_factory=dict)
    note: str | None = None


@dataclass(frozen=True)
class Trace:
    """What a model did at each step, kept on the device to measure fidelity."""

    choices: Tensor
    """What to force on another arm: for token models, the tokens."""
    outputs: Tensor
    """What to compare: for token models, logits [steps, ..., vocabulary]."""


class Engine(ABC):
    @abstractmethod
    def stream(self, request: Any, options: Options) -> Generator[Step | Chunk, None, Ending]:
        """Serve one request from a clean state, whatever the last one left behind."""

    @abstractmethod
    def trace(self, request: Any, options: Options, forced: Trace | None = None) -> Trace:
        """Take `max_steps` steps through the same code as `stream`, making the choices of `forced` if given."""

    def score(self, request: Any, chunks: Sequence[Any]) -> Score:
        """Judge a whole output. Called only where the workload offers `intelligibility`."""
        return Score("Score", None, "this workload has none")

    def fidelity(self, reference: Trace, candidate: Trace) -> Fidelity:
        """How far `candidate`, forced along `reference`, strays from it. This default suits token models."""
        return token_fidelity(reference.outputs, candidate.outputs)


class Workload(ABC):
    name: ClassVar[str]
    step_name: ClassVar[str]
    """What one step makes: a frame, a token."""
    step_seconds: ClassVar[float | None] = None
    """How long one step's output plays, where it does."""
    inapplicable: ClassVar[Mapping[str, str]] = {}
    """The switches that mean nothing here, each with the reason."""
    off_by_default: ClassVar[Mapping[str, str]] = {}
    """The switches that work here but slow the others down, each with a sentence that says so."""
    fidelity_steps: ClassVar[int] = 128
    """How many steps a comparison teacher-forces, if its budget allows."""
    step_functions: ClassVar[tuple[str, ...]]
    """The names of the `Graphed` functions that run once a step, whose kernel launches a comparison counts."""
    intelligibility: ClassVar[str | None] = None
    """If a comparison can also judge each arm's output, a line that says how."""

    model: str
    weights: str
    """`trained` or `seeded`. Known once `load` has run."""

    @abstractmethod
    def request(self, *args: Any, **kwargs: Any) -> Request:
        """Check a user's input. Its parameters are also the command's flags and the API's arguments."""

    @abstractmethod
    def load(self) -> None:
        """Bring the weights into host memory, once."""

    @abstractmethod
    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> Engine:
        """Put the loaded model on `device`."""

    @abstractmethod
    def join(self, chunks: Sequence[Any]) -> str | bytes:
        """The whole output: text, or the content of a media file."""

    @abstractmethod
    def example(self) -> Request:
        """A short request that goes through every compiled block and kernel, to build them ahead of visitors."""

    @abstractmethod
    def gpu_seconds(self, request: Any, options: Options) -> float:
        """A generous estimate of the GPU time that `request` needs, on a cold worker that has nothing to compile."""

    def serving(self, request: Any) -> Workload:
        """The workload that runs `request`. One that offers several models returns the chosen one."""
        return self

    def offered(self) -> Sequence[Workload]:
        """Everything that `serving` can return."""
        return [self]

    def rates(self, steps: int, seconds: float) -> dict[str, float]:
        """This workload's own speed figures for the receipt."""
        return {}


def checked_text(text: object, what: str, limit: int) -> str:
    if not isinstance(text, str) or not text.replace("\ufeff", "").strip():
        raise RequestError(f"The {what} is empty.")
    if len(text) > limit:
        raise RequestError(f"The {what} is too long: {len(text):,} characters, and the limit is {limit:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The {what} is not valid Unicode at character {error.start + 1}.") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def checked_count(value: object, what: str, lowest: int = 1, highest: int = MAX_SEED) -> int:
    if not isinstance(value, int | float) or not lowest <= value <= highest or value % 1:
        raise RequestError(f"{what} must be a whole number from {lowest} to {highest:,}, not {value}.")
    return int(value)


def checked_seed(seed: object) -> int:
    """None draws one. That happens here, in the web process, as forked workers all share one random state."""
    return secrets.randbelow(2**31) if seed is None else checked_count(seed, "The seed", lowest=0)


def checked_sampling(defaults: Sampling, **given: Any) -> Sampling:
    with as_request_error():
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


@contextmanager
def as_request_error() -> Iterator[None]:
    """`optim` reports a bad setting as a ValueError."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise RequestError(str(error)) from error
