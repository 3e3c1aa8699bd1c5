"""A model on its device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optim import Options
from zerostream.core.events import Chunk, Ending, Step
from zerostream.core.fidelity import Fidelity, Score, token_fidelity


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
