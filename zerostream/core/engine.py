"""A model on its device, and the sessions that it serves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, cast

from torch import Tensor

from optim import Options, Tally
from optim.measure import tally
from optim.measure.fidelity import Fidelity, Score, token_fidelity
from zerostream.core.errors import RequestError
from zerostream.core.events import Chunk, Ending, Event, Status, Step


@dataclass(frozen=True)
class Trace:
    """What a model did at each step, kept on the device to measure fidelity."""

    choices: Tensor
    """What to force on another arm: for token models, the tokens."""
    outputs: Tensor
    """What to compare: for token models, logits [steps, ..., vocabulary]."""


Steps = Generator[Step | Status | Chunk | list[Event] | None, None, Ending]
"""A request's work, which can be put down at each `yield`. None is such a place with nothing to report.

Events that a cancellation must not come between are yielded as a list.
"""


class Session:
    """One request's state. `steps` is its work, unless its engine steps it as part of a batch."""

    batch: Hashable | None = None
    """Sessions of one engine that have the same switches and the same `batch` are stepped together."""
    resume_at = 0.0
    """It is not stepped before this time of `time.perf_counter`. A session sets it to keep to a pace."""
    slack = 0.0
    """Seconds. Listeners who are nearer than this to being due go before it."""
    prebuffer = 0
    """As a request's, where the load calls for more."""
    crowded = False
    """Other jobs share the GPU, so a step should not queue work far ahead."""

    def __init__(self, request: Any, options: Options, steps: Steps | None = None) -> None:
        self.request, self.options, self.steps = request, options, steps
        self.tally = tally.current() or Tally()

    @property
    def waiting(self) -> bool:
        """It can do nothing until it is sent something, and is not stepped."""
        return False

    def send(self, message: object) -> None:
        raise RequestError("This request takes no further input.")

    def ending(self) -> Ending:
        """For a session that is cancelled now."""
        return Ending("cancelled")

    def advance(self) -> list[Event]:
        """The tally is active for the step alone: held any longer, it would take other sessions' counts."""
        assert self.steps is not None
        try:
            with self.tally.active():
                event = next(self.steps)
        except StopIteration as stop:
            return [stop.value]
        except Exception as error:
            return [error]
        return event if isinstance(event, list) else [] if event is None else [event]


class Engine(ABC):
    """Has either `open`, or just `stream` and then one slot. Only the scheduler's thread calls it."""

    slots: int | None = None
    """The most sessions that it has room for, if that is fewer than its workload's `slots`."""
    repeatable: ClassVar[bool] = False
    """A request makes the same chunks each time, so one that ran out of memory can be made again and go on."""

    def open(self, request: Any, options: Options) -> Session:
        """Take a slot. The session starts from a clean state, whatever the last one left behind."""
        if type(self).stream is Engine.stream:
            raise TypeError(f"{type(self).__name__} must define open or stream.")
        return Session(request, options, self.stream(request, options))

    def step(self, sessions: Sequence[Session], options: Options) -> list[list[Event]]:
        """Advance them all, and return each one's events. A failure is an event, which ends that session alone."""
        return [session.advance() for session in sessions]

    def close(self, session: Session) -> None:
        """Give its slot back, at any point of its work."""
        if session.steps is not None:
            with session.tally.active():
                session.steps.close()

    def stream(self, request: Any, options: Options) -> Generator[Any, None, Ending]:
        """Serve one request by itself: yields a `Step` for each step, and the chunks."""
        if type(self).open is Engine.open:
            raise TypeError(f"{type(self).__name__} must define open or stream.")
        session = self.open(request, options)
        try:
            for _, event in chain.from_iterable(self.drive([session], options)):
                if not isinstance(event, Ending):
                    yield event
        finally:
            self.close(session)
        return cast(Ending, event)

    def drive(self, sessions: Sequence[Session], options: Options) -> Iterator[list[tuple[Session, Event]]]:
        """The step loop for work that is not the scheduler's. Yields each step's events, and raises a failure."""
        live = list(sessions)
        while live:
            if any(session.waiting for session in live):
                raise RequestError("This request waits for input, which only a stream of the service's can be sent.")
            stepped = zip(live, self.step(live, options), strict=True)
            happened = [(session, event) for session, events in stepped for event in events]
            for session, event in happened:
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Ending):
                    live.remove(session)
            yield happened

    @abstractmethod
    def trace(self, request: Any, options: Options, forced: Trace | None = None) -> Trace:
        """Take `max_steps` steps through the same code as `stream`, making the choices of `forced` if given."""

    def score(self, request: Any, chunks: Sequence[Any]) -> Score:
        """Judge a whole output. Called only where the workload offers `intelligibility`."""
        return Score("Score", None, "this workload has none")

    def fidelity(self, reference: Trace, candidate: Trace) -> Fidelity:
        """How far `candidate`, forced along `reference`, strays from it. This default suits token models."""
        return token_fidelity(reference.outputs, candidate.outputs)
