"""A job's own time. Jobs take turns on one GPU, and each one's clock stands still while it is not its turn."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Clock:
    def __init__(self) -> None:
        self.paused = 0.0
        """Seconds. The scheduler adds to it."""
        self.crowded = False
        """Another job has been on the GPU during this one."""
        self.timing = False

    def now(self) -> float:
        return time.perf_counter() - self.paused

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Inside, no other job is stepped."""
        self.timing = True
        try:
            yield
        finally:
            self.timing = False


ACTIVE: ContextVar[Clock | None] = ContextVar("clock", default=None)


def current() -> Clock:
    """The clock of the job that is running. Outside the scheduler it is the wall's."""
    return ACTIVE.get() or Clock()
