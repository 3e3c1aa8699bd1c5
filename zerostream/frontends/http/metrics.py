"""Counts and times, for Prometheus."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest

BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """`labels` go on every series. Each family is called with the values of its own labels."""

    def __init__(self, **labels: str) -> None:
        disable_created_metrics()
        self._registry = CollectorRegistry()

        def family(kind: Any, name: str, meaning: str, *own: str, **more: Any) -> Any:
            made = kind(f"zerostream_{name}", meaning, [*labels, *own], registry=self._registry, **more)
            return lambda *values: made.labels(*labels.values(), *values)

        self.requests = family(Counter, "requests", "Requests and sockets that have ended.", "route", "status")
        self.errors = family(Counter, "errors", "Errors told to callers, those in mid-stream too.", "code")
        self.active_streams = family(Gauge, "active_streams", "Streams that are queued or running.", "workload")
        self.steps = family(Counter, "steps", "Frames or tokens delivered.", "workload")
        self.first_chunk_seconds, self.queue_seconds = (
            family(Histogram, name, meaning, "workload", buckets=BOUNDS)
            for name, meaning in (
                ("first_chunk_seconds", "From a stream's request to its first chunk."),
                ("queue_seconds", "From a stream's submission to its admission."),
            )
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)
