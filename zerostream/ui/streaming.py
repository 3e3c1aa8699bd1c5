"""A stream as JSON messages, for the page and the streaming endpoints."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from zerostream.receipt import Receipt
from zerostream.runner import Delivery
from zerostream.ui.bridge import GpuCall, events
from zerostream.ui.tab import Tab
from zerostream.worker import Status, Stream

MIN_INTERVAL = 0.05
"""Seconds. Tokens come faster than Gradio can send messages, so those that come closer than this are sent together."""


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
