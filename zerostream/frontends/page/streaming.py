"""A stream as JSON messages, for the page and the streaming endpoints."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from typing import Any

from zerostream.core.events import Delivery, Status
from zerostream.core.receipt import Receipt
from zerostream.frontends.page.gpu_call import GpuCall, events
from zerostream.frontends.page.tab import Tab
from zerostream.serving.jobs import Stream

MIN_INTERVAL = 0.05
"""Seconds. Tokens come faster than Gradio can send messages, so those that come closer than this are sent together."""
BACKLOG_CHARACTERS = 12_000_000


class Backlog:
    """A run's latest messages, by number: the value of the page's live component.

    A tab in the background sees only some of the values that it is sent, so each repeats the recent ones.
    That costs no bandwidth, because Gradio sends the difference between a value and the last.
    """

    def __init__(self) -> None:
        self._run, self._count, self._size = uuid.uuid4().hex, 0, 0
        self._kept: dict[str, dict[str, Any]] = {}

    def add(self, message: dict[str, Any]) -> dict[str, Any]:
        while self._size > BACKLOG_CHARACTERS:
            self._size -= len(str(self._kept.pop(next(iter(self._kept)))))
        self._kept[f"m{self._count}"] = message
        self._count, self._size = self._count + 1, self._size + len(str(message))
        return {"run": self._run, "count": self._count, "messages": dict(self._kept)}


def messages(tab: Tab, gpu: GpuCall, job: Stream) -> Iterator[dict[str, Any]]:
    """Messages of `type` status, chunk and, last, receipt."""
    waiting: list[Delivery] = []
    sent_at = -MIN_INTERVAL

    def flush() -> dict[str, Any]:
        last, chunks = waiting[-1], [delivery.chunk for delivery in waiting]
        waiting.clear()
        return {"type": "chunk", "steps": last.steps, "elapsed_ms": round(last.elapsed_ms, 2), **tab.payload(chunks)}

    for event in events(gpu, job):
        if isinstance(event, Status):
            yield {"type": "status", "message": event.message}
        elif isinstance(event, Receipt):
            if waiting:
                yield flush()
            yield {"type": "receipt", "receipt": event.to_json()}
        else:
            waiting.append(event)
            # Media is never held back: its chunks are few, and the player is waiting for each.
            if tab.workload.step_seconds or time.monotonic() - sent_at >= MIN_INTERVAL:
                yield flush()
                sent_at = time.monotonic()
