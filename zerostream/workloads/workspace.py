"""Device state that sessions take turns in.

A CUDA graph holds the addresses of the tensors that it was captured over. So the one-row path has one working state,
and one set of graphs, however many sessions there are. When another session's turn comes, the last one's state is set
aside. That copies only what it has filled, and a lone stream copies nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from optim import KVCache


class Workspace:
    """`reset` prepares `parts` for an owner's first turn."""

    def __init__(self, *parts: Tensor | KVCache, reset: Callable[[], None] = lambda: None) -> None:
        self.parts, self.reset = parts, reset
        self._owner: object = None
        self._saved: dict[object, list[Any]] = {}

    def holds(self, owner: object) -> bool:
        return owner is self._owner

    def take(self, owner: object) -> None:
        if owner is self._owner:
            return
        if self._owner is not None:  # if this runs out of memory, nothing has changed
            self._saved[self._owner] = [
                part.clone() if isinstance(part, Tensor) else part.save() for part in self.parts
            ]
        self._owner = owner
        if (saved := self._saved.pop(owner, None)) is None:
            return self.reset()
        for part, held in zip(self.parts, saved, strict=True):
            (part.copy_ if isinstance(part, Tensor) else part.restore)(held)

    def release(self, owner: object) -> None:
        self._saved.pop(owner, None)
        if owner is self._owner:
            self._owner = None

    @contextmanager
    def lease(self) -> Iterator[Callable[[], None]]:
        """Gives a function to call before each step."""
        owner = object()
        try:
            yield partial(self.take, owner)
        finally:
            self.release(owner)
