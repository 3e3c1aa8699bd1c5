"""What the garbage collector must leave alone.

A fork has none of its parent's other threads. If it collected an object that owns some, as FFmpeg's filter graphs
do, it would wait for them for ever. So all that a fork inherits is exempt, whoever forks: on ZeroGPU `spaces` does.
That also spares it a copy of every page of inherited objects, which a collection writes to.
"""

from __future__ import annotations

import gc
import os

_settled_in: int | None = None


def settle() -> None:
    """Exempt what is alive now: a full collection of it would stop every stream for longer than a chunk."""
    global _settled_in
    _settled_in = os.getpid()
    gc.freeze()
    gc.collect()  # of nothing. The next is then due sooner, and is short: it waits for a quarter of what the last kept


def unsettle() -> None:
    """Undo this process's own `settle`, since engines are freed by the collector."""
    if _settled_in == os.getpid():
        gc.unfreeze()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gc.freeze)
