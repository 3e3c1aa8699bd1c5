"""Background threads that may be inside torch, or be the last to hold a tensor.

As it exits, Python stops a daemon thread wherever it is, and inside torch that aborts the process. Any other thread it
waits for without asking it to end. These are asked, then interrupted, and waited for only so long.
"""

from __future__ import annotations

import atexit
import ctypes
import threading
import time
from collections.abc import Callable
from functools import cache

GRACE_SECONDS = 1.0
"""For a thread to end by itself."""
INTERRUPTED_SECONDS = 5.0
"""For the operator in hand to return. A thread that takes longer is most likely in a system call, where it is safe."""


def start(
    name: str, work: Callable[[], object], stop: Callable[[], object] | None = None, *, may_block: bool = False
) -> None:
    """`stop` asks `work` to return, and must not wait. Work that has none is interrupted at once.

    Work that `may_block` for good, as a caller's iterator may, gets only the grace.
    """
    _register()
    _Thread(name, work, stop, may_block).start()


class _Thread(threading.Thread):
    def __init__(
        self, name: str, work: Callable[[], object], stop: Callable[[], object] | None, may_block: bool
    ) -> None:
        super().__init__(target=work, name=name, daemon=True)
        self._ask, self.may_block = stop, may_block

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._ask = None  # what it holds is freed while the thread can still be found

    def stop(self) -> None:
        (self._ask or self.interrupt)()

    def interrupt(self) -> None:
        """Raise `SystemExit` in it, at its next line of Python."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit))


@cache
def _register() -> None:
    """Not on import: exit handlers run last to first, and this must come before torch's."""
    atexit.register(_end_all)


def _end_all() -> None:
    _end(_running(), _Thread.stop, GRACE_SECONDS)
    _end([thread for thread in _running() if not thread.may_block], _Thread.interrupt, INTERRUPTED_SECONDS)


def _running() -> list[_Thread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _Thread) and thread.is_alive()]


def _end(threads: list[_Thread], how: Callable[[_Thread], None], seconds: float) -> None:
    for thread in threads:
        how(thread)
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
