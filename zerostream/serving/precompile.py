"""Building AOTI packages and filling Triton's cache ahead of any visitor."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from optim import Options
from optim.measure.tally import summary
from zerostream.core.events import Status, Step
from zerostream.core.progress import say
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.serving.runner import Runner

TRANSFORMS = ("aoti", "fp8", "int8", "fusion", "fp8_attention")


@dataclass(frozen=True)
class Precompile:
    """Run a short request under each variant. Yields `Status` lines, then the switches that failed, with reasons."""

    workload: str
    request: Request
    variants: tuple[Options, ...]
    compiles = True

    def gpu_seconds(self, workload: Workload) -> float:
        return 900  # within the platform's ceiling for a start-up call, even after its factor of 1.5

    def run(self, runner: Runner) -> Generator[Any, None, None]:
        allowed, runner.store.compile = runner.store.compile, True
        skipped: dict[str, str] = {}
        try:
            for number, options in enumerate(self.variants, 1):
                yield Status(f"{runner.workload.model}: {options} ({number} of {len(self.variants)})")
                run = yield from runner.run(self.request, options, deliver=lambda _: Step())
                skipped |= run.receipt.skipped
        finally:
            runner.store.compile = allowed
        yield skipped


def precompile(
    workloads: Mapping[str, Workload], gpu: Callable[[Precompile], Iterable[Any]], use: Options | None = None
) -> bool:
    """Build every subset of the transforms in `use` (by default `$ZEROSTREAM_COMPILE`, or all). True if all went well.

    A failure is reported and passed over: requests then run without that switch, and their receipts say why.
    """
    use = use or Options.parse(os.environ.get("ZEROSTREAM_COMPILE", "all"))
    variants = tuple(Options.combinations(name for name in use.names if name in TRANSFORMS)[1:])
    problems = []
    for name, workload in workloads.items():
        for offered, example in [
            (each, example) for each in workload.offered() if variants for example in each.examples()
        ]:
            try:
                for event in gpu(Precompile(name, example, variants)):
                    if isinstance(event, Status):
                        say(f"      {event.message}")
                    else:
                        problems += [
                            f"{offered.model}: {switch} was not built: {why}." for switch, why in event.items()
                        ]
            except Exception as error:
                problems.append(f"{offered.model} could not be prepared ({summary(error)}).")
    say(*problems or ["Packages and kernels are ready."])
    return not problems


def prepare_to_fork() -> None:
    """Do once, in the web process, what every cold worker would otherwise repeat. Nothing here touches the GPU."""
    if find_spec("triton"):
        for module in ("optim.kernels.decode.gpu", "optim.kernels.codec.gpu", "triton.experimental.gluon"):
            import_module(module)  # Triton imports the last one at its first launch
        import_module("triton.runtime.cache").triton_key()  # hashes Triton's own library, and remembers the result
