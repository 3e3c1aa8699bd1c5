"""Serving a handle from a generator of events, on a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator
from contextlib import closing
from contextvars import copy_context
from typing import Any

from zerostream.core.events import Step
from zerostream.core.handle import Handle

GRACE_SECONDS = 1.0
"""How long a cancelled generator has to end by itself, with its receipt."""


def pump(events: Generator[Any, None, None], handle: Handle, *, paced: bool) -> None:
    """`events` must yield often, a `Step` if it has nothing else. If `paced`, it waits for a reader who falls behind.

    It runs in a copy of the caller's context, which on ZeroGPU holds the visitor's quota token.
    """
    changed = threading.Event()
    if paced:
        handle.wake = changed.set

    def serve() -> None:
        deadline = None
        try:
            with closing(events):
                for event in events:
                    if not isinstance(event, Step):
                        handle.put(event)
                    while paced and handle.stalled and not handle.cancelled:
                        changed.wait()
                        changed.clear()
                    if handle.cancelled:
                        deadline = deadline or time.monotonic() + GRACE_SECONDS
                        if time.monotonic() > deadline:
                            break
        except BaseException as error:
            handle.finish(error)
        else:
            handle.finish()

    threading.Thread(target=copy_context().run, args=(serve,), name="zerostream-job", daemon=True).start()
