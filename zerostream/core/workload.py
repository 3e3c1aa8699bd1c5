"""The contract between a workload and the service.

A `Workload` lives in the web process: it checks requests and holds weights on the host.
Its `Engine` lives with the scheduler: it owns GPU state, and turns requests into chunks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from optim import Options, Store
from optim.options import EXTRAS
from zerostream.core.engine import Engine
from zerostream.core.parameters import Parameters
from zerostream.core.requests import Request


class Workload(ABC):
    name: ClassVar[str]
    step_name: ClassVar[str]
    """What one step makes: a frame, a token."""
    step_seconds: ClassVar[float | None] = None
    """How long one step's output plays, where it does."""
    parameters: ClassVar[type[Parameters] | None] = None
    """The model that `request` is made from, by `request_method`."""
    slots: ClassVar[int] = 1
    """The most sessions that its engine can have open."""
    inapplicable: ClassVar[Mapping[str, str]] = {}
    """The switches that mean nothing here, each with the reason."""
    extras: ClassVar[tuple[str, ...]] = ()
    """Those of `optim.options.EXTRAS` that it takes."""
    off_by_default: ClassVar[Mapping[str, str]] = {}
    """The switches that work here but cost more than they give, each with a sentence that says so."""
    fidelity_steps: ClassVar[int] = 128
    """How many steps a comparison teacher-forces, if its budget allows."""
    step_functions: ClassVar[tuple[str, ...]]
    """The names of the `Graphed` functions that run once a step, whose kernel launches a comparison counts."""
    intelligibility: ClassVar[str | None] = None
    """If a comparison can also judge each arm's output, a line that says how."""

    model: str
    weights: str = "unread"
    """`trained` or `seeded`, once `load` has run. A request can be cancelled before that."""

    request: Callable[..., Request]
    """Checks a user's input. Its parameters are also the command's flags and the API's arguments."""

    @property
    def cannot_use(self) -> dict[str, str]:
        """`inapplicable`, and the extras that it does not take."""
        return {**{name: why for name, why in EXTRAS.items() if name not in self.extras}, **self.inapplicable}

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

    def examples(self) -> Sequence[Request]:
        """One for each shape that has packages of its own."""
        return [self.example()]

    def message(self, request: Any, message: Any) -> Any:
        """Check what a caller sends to a request that is running. It must accept its own result again."""
        return message

    def save(self, chunks: Iterable[Any], path: Path) -> None:
        """Write the whole output to a file."""
        content = self.join(list(chunks))
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def job(self, request: Any, options: Options) -> Any:
        """The job that serves `request`, if that is not one session."""
        return None

    def serving(self, request: Any) -> Workload:
        """The workload that runs `request`. One that offers several models returns the chosen one."""
        return self

    def offered(self) -> Sequence[Workload]:
        """Everything that `serving` can return."""
        return [self]

    def rates(self, steps: int, seconds: float) -> dict[str, float]:
        """This workload's own speed figures for the receipt."""
        return {}
