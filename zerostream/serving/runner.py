"""One workload on the device: runs a request, times it and writes its receipt."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property

import torch

from optim import SWITCHES, Options, Store, Tally, hardware
from optim.measure import tally
from zerostream.core.engine import Engine
from zerostream.core.events import Chunk, Delivery, Ending, Step
from zerostream.core.receipt import Receipt, account, by_kind
from zerostream.core.requests import Request
from zerostream.core.workload import Workload

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def default_options(workload: Workload | None = None) -> Options:
    """For a GPU, all that `workload` does not leave off. On a CPU the switches are there to be checked, not be fast."""
    left_off = workload.off_by_default if workload else {}
    return Options.parse([name for name in SWITCHES if name not in left_off and torch.cuda.is_available()])


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: str
    note: str | None = None

    @classmethod
    def choose(cls, dtype: str | None) -> Placement:
        """The GPU if there is one. BF16 there and float32 on a CPU, unless `dtype` says otherwise."""
        if not torch.cuda.is_available():
            return cls(torch.device("cpu"), dtype or "float32")
        device = torch.device("cuda", torch.cuda.current_device())
        if dtype != "float32" and (reason := hardware.bfloat16_obstacle(device)):
            return cls(device, "float32", f"Ran in float32: {reason}.")
        return cls(device, dtype or "bfloat16")


@dataclass
class Run:
    """The record of one request. Times are in milliseconds from its start, with set-up taken out."""

    tally: Tally
    step_times: list[float] = field(default_factory=list)
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """For each chunk, its time and the steps delivered so far."""
    receipt: Receipt = field(init=False)


class Runner:
    def __init__(self, workload: Workload, placement: Placement, store: Store) -> None:
        self.workload, self.placement, self.store = workload, placement, store
        self.on_setup: Callable[[str], None] | None = None

    @property
    def engine(self) -> Engine:
        engine, cost = self._started
        tally.use(cost)
        return engine

    @cached_property
    def _started(self) -> tuple[Engine, tally.Cost]:
        with tally.setup("upload") as cost:
            self.workload.load()
            return self.workload.start(self.placement.device, DTYPES[self.placement.dtype], self.store), cost

    def new_tally(self) -> Tally:
        return Tally(on_setup=self.on_setup)

    def run(
        self,
        request: Request,
        options: Options,
        counted: Tally | None = None,
        deliver: Callable[[Delivery], Step | Delivery] = lambda delivery: delivery,
    ) -> Generator[Step | Delivery, None, Run]:
        """Yields each step, and what `deliver` makes of each chunk."""
        run = Run(counted or self.new_tally())
        held = self._start_memory_watch()
        start, steps = time.perf_counter(), 0
        with run.tally.active(), closing(self.engine.stream(request, options)) as stream:
            while True:
                try:
                    event = next(stream)
                except StopIteration as stop:
                    ending: Ending = stop.value
                    break
                now = (time.perf_counter() - start) * 1e3 - run.tally.setup_ms
                if isinstance(event, Chunk):
                    steps += event.steps
                    run.arrivals.append((now, steps))
                    yield deliver(Delivery(event, steps, now))
                else:
                    run.step_times.append(now)
                    yield event
        run_ms = (time.perf_counter() - start) * 1e3 - run.tally.setup_ms
        run.receipt = self._receipt(request, options, run, ending, run_ms, held)
        return run

    def _start_memory_watch(self) -> int | None:
        if self.placement.device.type != "cuda":
            return None
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def _peak_memory_mb(self, counted: Tally, held: int | None) -> float | None:
        """What the run would need alone: all that it relies on, plus its passing peak. Other variants do not count."""
        if held is None:
            return None
        passing = torch.cuda.max_memory_allocated() - max(held, torch.cuda.memory_allocated())
        return round((sum(cost.gpu_bytes for cost in counted.used) + passing) / 1e6, 1)

    def _receipt(
        self, request: Request, options: Options, run: Run, ending: Ending, run_ms: float, held: int | None
    ) -> Receipt:
        workload, counted = self.workload, run.tally
        engaged, skipped = account(options, counted, workload.inapplicable)
        steps = run.arrivals[-1][1] if run.arrivals else 0
        notes = [
            "Random weights: the timing is real, the output is noise." if workload.weights == "seeded" else None,
            self.placement.note,
            *(f"Ran without {name}: {why}." for name, why in counted.skipped.items() if name not in SWITCHES),
            ending.note,
        ]
        return Receipt(
            workload=workload.name,
            model=workload.model,
            weights=workload.weights,
            device=hardware.device_name(self.placement.device),
            dtype=self.placement.dtype,
            seed=request.seed,
            requested=options.names,
            engaged=engaged,
            skipped=skipped,
            counters=dict(counted.counts),
            notes=[note for note in notes if note],
            setup_ms=round(float(counted.setup_ms), 2),
            setup=by_kind(counted.paid),
            first_chunk_ms=round(run.arrivals[0][0], 2) if run.arrivals else None,
            run_ms=round(run_ms, 2),
            steps=steps,
            steps_per_second=round(steps / run_ms * 1e3, 3),
            stop_reason=ending.stop_reason,
            peak_memory_mb=self._peak_memory_mb(counted, held),
            details={**workload.rates(steps, run_ms / 1e3), **ending.details},
        )
