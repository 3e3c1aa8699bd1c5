"""A stream as JSON messages, for the page and the streaming endpoints."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from zerostream.core.errors import RequestError
from zerostream.core.events import Delivery, Status
from zerostream.core.handle import Handle
from zerostream.core.receipt import Receipt
from zerostream.frontends.page.gpu_call import Gpu, caller_left, events
from zerostream.frontends.page.tab import Tab
from zerostream.serving.jobs import StreamJob

MIN_INTERVAL = 0.05
"""Seconds. Tokens come faster than they are worth sending, so those that come closer than this are sent together."""
_STEERED: WeakValueDictionary[str, Handle] = WeakValueDictionary()


def messages(tab: Tab, gpu: Gpu, job: StreamJob) -> Iterator[dict[str, Any]]:
    """Messages of `type` status, chunk and, last, receipt. If it can be steered, the first has the id of the `run`."""
    run = secrets.token_urlsafe(16)
    keep = partial(_STEERED.__setitem__, run) if tab.steerable(job.request) else None
    with closing(events(gpu, job, caller_left(), keep)) as happening:
        for index, message in enumerate(as_messages(happening, tab, tab.payload, lambda s: {"message": s.message})):
            if keep and not index:
                yield {"type": "status", "message": "Live.", "run": run}
            yield message


def steer(run: str, message: Any) -> None:
    if (handle := _STEERED.get(str(run))) is None or handle.done.is_set():
        raise RequestError("There is no such live run: it may have ended.")
    handle.send(message)


def as_messages(
    happening: Iterable[Any],
    tab: Tab,
    payload: Callable[[Sequence[Any]], dict[str, Any]],
    status: Callable[[Status], dict[str, Any]],
) -> Iterator[dict[str, Any]]:
    waiting: list[Delivery] = []
    sent_at = -MIN_INTERVAL
    for event in happening:
        if isinstance(event, Delivery):
            waiting.append(event)
        # Media is never held back: its chunks are few, and the player is waiting for each.
        due = tab.workload.step_seconds or isinstance(event, Receipt) or time.monotonic() - sent_at >= MIN_INTERVAL
        if waiting and due:
            last, chunks = waiting[-1], [delivery.chunk for delivery in waiting]
            waiting.clear()
            yield {"type": "chunk", "steps": last.steps, "elapsed_ms": round(last.elapsed_ms, 2), **payload(chunks)}
            sent_at = time.monotonic()
        if isinstance(event, Status):
            yield {"type": "status", **status(event)}
        elif isinstance(event, Receipt):
            yield {"type": "receipt", "receipt": event.to_json()}
