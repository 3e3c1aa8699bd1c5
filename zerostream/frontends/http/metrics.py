"""Counts and times, in Prometheus' text format. Only the event loop touches them."""

from __future__ import annotations

from collections import defaultdict

BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
FAMILIES = {
    "requests_total": ("counter", "Requests and sockets that have ended."),
    "errors_total": ("counter", "Errors told to callers, those in mid-stream too."),
    "active_streams": ("gauge", "Streams that are queued or running."),
    "steps_total": ("counter", "Frames or tokens delivered."),
    "first_chunk_seconds": ("histogram", "From a stream's request to its first chunk."),
    "queue_seconds": ("histogram", "From a stream's submission to its admission."),
}
Labels = tuple[tuple[str, object], ...]


class Metrics:
    """`labels` go on every series. No label's value comes from a caller, so none needs escaping."""

    def __init__(self, **labels: str) -> None:
        self._labels: Labels = tuple(labels.items())
        self._series: dict[str, dict[tuple[str, Labels], float]] = {name: defaultdict(int) for name in FAMILIES}

    def add(self, name: str, amount: float = 1, **labels: object) -> None:
        self._series[name]["", tuple(labels.items())] += amount

    def observe(self, name: str, seconds: float, **labels: object) -> None:
        series, key = self._series[name], tuple(labels.items())
        for bound in (*BOUNDS, "+Inf"):
            series["_bucket", (*key, ("le", bound))] += seconds <= float(bound)
        series["_sum", key] += seconds
        series["_count", key] += 1

    def text(self) -> str:
        lines = []
        for name, (kind, meaning) in FAMILIES.items():
            lines += [f"# HELP zerostream_{name} {meaning}", f"# TYPE zerostream_{name} {kind}"]
            for (suffix, labels), value in self._series[name].items():
                written = ",".join(f'{label}="{text}"' for label, text in self._labels + labels)
                lines.append(f"zerostream_{name}{suffix}{{{written}}} {value}")
        return "\n".join(lines) + "\n"
