"""The choice between the single path and the batched one."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optim import Options, Variants, hardware
from optim.cache import Cache
from optim.measure import tally
from zerostream.core.engine import Engine, Session
from zerostream.core.errors import RequestError
from zerostream.core.events import Event
from zerostream.core.parameters import Parameters, describe
from zerostream.workloads.batch import Batch, BatchedSession


def has_paths(parameters: type[Parameters] | None) -> bool:
    """Whether the workload with these parameters has a batched path."""
    return parameters is not None and any("batched" in (each.choices or ()) for each in describe(parameters))


class BatchingEngine(Engine):
    """An engine with two paths. They round differently, so a session keeps to the one that it starts on."""

    device: torch.device

    def __init__(self, variants: Variants[Any]) -> None:
        self._models, self._batches = variants, Cache[Options, Batch[Any]]("transform")

    @abstractmethod
    def open_single(self, request: Any, options: Options) -> Session: ...

    @abstractmethod
    def open_batched(self, batch: Any, request: Any, options: Options) -> BatchedSession: ...

    @abstractmethod
    def new_batch(self, model: Any, options: Options) -> Batch[Any]: ...

    def batch(self, options: Options) -> Batch[Any]:
        if reason := self._obstacle():
            raise RequestError(f"The batched path cannot run here: {reason}. Use the single path.")
        if options.aoti:
            tally.skip("aoti", "the batched path has no package, as it would need one for every number of rows")
        model = self._models[Options(fp8=options.fp8, int8=options.int8)]
        options = replace(options, aoti=False, fp8_attention=False)
        return self._batches.get(options, lambda: self.new_batch(model, options))

    def open(self, request: Any, options: Options) -> Session:
        # The load never chooses the path, or a seed would not repeat its result.
        shares = request.path == "auto" and request.shared and not self._obstacle()
        if shares or request.path == "batched":
            session: Session = self.open_batched(self.batch(options), request, options)
        else:
            session = self.open_single(request, options)
        session.request = replace(request, path="single" if session.batch is None else "batched")
        return session

    def step(self, sessions: Sequence[Any], options: Options) -> list[list[Event]]:
        batch = sessions[0].batch
        return super().step(sessions, options) if batch is None else batch.step(sessions)

    def close(self, session: Session) -> None:
        session.batch.leave(session) if isinstance(session, BatchedSession) else super().close(session)

    def warm(self, options: Options) -> Iterator[object]:
        return iter(()) if self._obstacle() else self.batch(options).warm()

    def trace_batched(self, request: Any, options: Options, forced: Tensor | None) -> list[tuple[Tensor, ...]]:
        session = self.open_batched(self.batch(options), request, options)
        session.forced, session.traced = None if forced is None else forced.contiguous(), []
        try:
            deque(self.drive([session], options), maxlen=0)
        finally:
            session.batch.leave(session)
        return session.traced

    def _obstacle(self) -> str | None:
        return hardware.kernel_obstacle(self.device) or hardware.tf32_obstacle(self.device)
