"""Where a request stands with the scheduler, and how urgent it is."""

from __future__ import annotations

from enum import Enum, IntEnum, auto


class State(Enum):
    """QUEUED → RUNNING ⇄ WAITING_… → ENDED. One that must start again, as after a lack of memory, is queued again."""

    PREPARING = auto()
    """A package that it needs is being built by another process."""
    QUEUED = auto()
    RUNNING = auto()
    WAITING_FOR_INPUT = auto()
    WAITING_FOR_READER = auto()
    ENDED = auto()


class Priority(IntEnum):
    PROMISED = -1
    """Its call has been admitted already, so it starts first, whatever the load."""
    LIVE = 0
    """Someone is listening. It is admitted only if it can be kept fed."""
    BACKGROUND = 1
    """It is admitted after those, whenever there is a slot, and the scheduler promises it no pace."""
