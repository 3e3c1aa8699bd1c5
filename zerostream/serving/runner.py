"""One workload on the device: opens and steps its sessions, times them and writes their receipts."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch

from optim import SWITCHES, Options, Store, Tally, hardware
from optim.cache import Cache
from optim.measure import tally
from zerostream.core.clock import Clock
from zerostream.core.clock import current as current_clock
from zerostream.core.engine import Engine, Session
from zerostream.core.events import Chunk, Delivery, Ending, Event, Step
from zerostream.core.receipt import Receipt, account, by_kind
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.serving.load import LoadMeter
from zerostream.workloads.paths import BatchingEngine

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def default_options(workload: Workload | None = None) -> Options:
    """For a GPU, all that `workload` does not leave off. On a CPU the switches are there to be checked, not be fast."""
    left_off = workload.off_by_default if workload else {}
    return Options.parse([name for name in SWITCHES if name not in left_off and torch.cuda.is_available()])


class PackageNeeded(BaseException):
    """Raised in place of a compile that must not hold the scheduler. Nothing on its way may take it for a failure."""

    run: tuple[Any, Options] | None = None
    """The request and the switches that need it."""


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


@dataclass(eq=False)
class Run:
    """The record of one request. Times are in milliseconds from its start, with set-up and pauses taken out."""

    tally: Tally
    step_times: list[float] = field(default_factory=list)
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """For each chunk, its time and the steps delivered so far."""
    receipt: Receipt = field(init=False)
    _: KW_ONLY
    request: Any = None
    options: Options = Options()  # noqa: RUF009
    clock: Clock = field(default_factory=current_clock)
    queue_ms: float = 0.0
    engine: Engine = field(init=False)
    session: Session = field(init=False)
    path: dict[str, str] = field(default_factory=dict)
    """For the receipt, where the engine has two."""
    held: list[Chunk] = field(default_factory=list)
    """Its first chunks, while they are short of its prebuffer."""
    held_bytes: int | None = None
    """What the GPU held at the start, if the run's peak is being watched."""

    def __post_init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._start, self._paused_before = self.clock.now(), self.clock.paused

    @property
    def elapsed_ms(self) -> float:
        return (self.clock.now() - self._start) * 1e3 - (self.tally.setup_ms if self.tally.paid else 0)

    @property
    def paused_ms(self) -> float:
        return (self.clock.paused - self._paused_before) * 1e3

    @property
    def steps(self) -> int:
        return self.arrivals[-1][1] if self.arrivals else 0

    @property
    def alone(self) -> bool:
        return self.clock.timing or not self.clock.crowded

    def prebuffered(self, events: list[Event]) -> list[Event]:
        """What may be delivered of a step's events, before any chunk has been."""
        chunks = [*self.held, *(event for event in events if isinstance(event, Chunk))]
        enough = sum(chunk.steps for chunk in chunks) >= max(self.request.prebuffer, self.session.prebuffer)
        if enough or any(isinstance(event, Ending | Exception) for event in events):
            events, self.held = [*self.held, *events], []
            return events
        self.held = chunks
        return [event for event in events if not isinstance(event, Chunk)]


class Runner:
    def __init__(self, workload: Workload, placement: Placement, store: Store) -> None:
        self.workload, self.placement, self.store = workload, placement, store
        self.on_setup: Callable[[str], None] | None = None
        self.loads = defaultdict[Hashable, LoadMeter](LoadMeter)
        """For each set of switches, and each path."""
        self.loaded = False
        """Its weights are known to be in host memory."""
        self._loading = threading.Lock()
        self._engines: Cache[None, Engine] = Cache("upload")

    @property
    def engine(self) -> Engine:
        """Started when first needed, and again if it has been evicted."""
        return self._engines.get(None, self._start_engine)

    def load(self) -> None:
        with self._loading:
            self.workload.load()
        self.loaded = True

    def slots(self, most: int) -> int:
        """An engine may have fewer than its workload, which is known only once it has started."""
        engine = self._engines.peek(None)
        return 1 if engine is None else min(most, engine.slots or most)

    def new_tally(self) -> Tally:
        return Tally(on_setup=self.on_setup or (tally.current() or Tally()).on_setup)

    def open(self, run: Run) -> None:
        if self.placement.device.type == "cuda" and run.alone:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            run.held_bytes = torch.cuda.memory_allocated()
        run.begin()
        with run.tally.active():
            run.engine = self.engine
            run.session = run.engine.open(run.request, run.options)
        run.session.crowded = not run.alone
        if isinstance(run.engine, BatchingEngine):
            run.path = {"kernel_path": run.session.request.path}

    def step(self, runs: Sequence[Run]) -> list[list[Any]]:
        """Each one's events, with a `Delivery` for each chunk, and its `Receipt` or an exception at its end."""
        for run in runs:
            run.session.crowded = not run.alone
        happened = runs[0].engine.step([run.session for run in runs], runs[0].options)
        return [
            [self._record(run, event) for event in (events if run.arrivals else run.prebuffered(events))]
            for run, events in zip(runs, happened, strict=True)
        ]

    def close(self, run: Run) -> None:
        run.engine.close(run.session)
        del run.engine, run.session  # a record must not keep a model on the GPU

    def run(
        self,
        request: Request,
        options: Options,
        counted: Tally | None = None,
        deliver: Callable[[Delivery], Step | Delivery] = lambda delivery: delivery,
        streams: int = 1,
    ) -> Generator[Step | Delivery, None, Run]:
        """One request from start to end, for a job that makes several. Yields each step, and what `deliver` makes of
        each chunk.

        Several `streams` have a seed each, and only their steps are yielded. The record then has the arrivals of all.
        """
        first, job = Run(counted or self.new_tally(), request=request, options=options), tally.current() or Tally()
        seeds = range(request.seed + 1, request.seed + streams)
        runs = [first, *(Run(self.new_tally(), request=replace(request, seed=n), options=options) for n in seeds)]
        opened, arrivals, steps = dict[Session, Run](), [], 0
        try:
            for run in runs:
                self.open(run)
                opened[run.session] = run
            for happened in first.engine.drive(list(opened), options):
                job.used |= first.tally.used  # so that none of it is evicted meanwhile
                events = [self._record(opened[session], event) for session, event in happened]
                if streams == 1:
                    passed = (event for event in events if not isinstance(event, Receipt))
                    yield from (deliver(event) if isinstance(event, Delivery) else event for event in passed)
                else:
                    made = (event.chunk.steps for event in events if isinstance(event, Delivery))
                    arrivals += [(first.elapsed_ms, steps := steps + count) for count in made]
                    yield Step()
                first.session.crowded = not first.alone
        except PackageNeeded as needed:
            needed.run = request, options
            raise
        finally:
            job.used |= first.tally.used
            job.short_of_memory |= first.tally.short_of_memory
            for run in opened.values():
                self.close(run)
        if streams > 1:
            first.arrivals, run_ms = arrivals, round(first.elapsed_ms, 2)
            first.receipt = replace(first.receipt, run_ms=run_ms, peak_memory_mb=self._peak_memory_mb(first))
        return first

    def _start_engine(self) -> Engine:
        self.load()
        return self.workload.start(self.placement.device, DTYPES[self.placement.dtype], self.store)

    def _record(self, run: Run, event: Event) -> Any:
        if isinstance(event, Chunk):
            run.arrivals.append((now := run.elapsed_ms, steps := run.steps + event.steps))
            return Delivery(event, steps, now)
        if isinstance(event, Ending):
            return self.receipt(run, event)
        run.step_times.append(run.elapsed_ms)
        return event

    def _peak_memory_mb(self, run: Run) -> float | None:
        """What the run would need alone: all that it relies on, plus its passing peak. Other variants do not count."""
        if (held := run.held_bytes) is None or not run.alone:  # the GPU's peak would be partly another's
            return None
        passing = torch.cuda.max_memory_allocated() - max(held, torch.cuda.memory_allocated())
        return round((sum(cost.gpu_bytes for cost in run.tally.used) + passing) / 1e6, 1)

    def receipt(self, run: Run, ending: Ending) -> Receipt:
        workload, counted, request, options = self.workload, run.tally, run.request, run.options
        steps, run_ms = run.steps, max(run.elapsed_ms, 1e-6)
        engaged, skipped = account(options, counted, workload.cannot_use)
        notes = [
            "Random weights: the timing is real, the output is noise." if workload.weights == "seeded" else None,
            self.placement.note,
            *(f"Ran without {name}: {why}." for name, why in counted.skipped.items() if name not in vars(options)),
            ending.note,
        ]
        run.receipt = Receipt(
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
            peak_memory_mb=self._peak_memory_mb(run),
            details={**workload.rates(steps, run_ms / 1e3), **ending.details, **run.path},
            queue_ms=round(run.queue_ms, 2),
            paused_ms=round(run.paused_ms, 2),
        )
        return run.receipt
