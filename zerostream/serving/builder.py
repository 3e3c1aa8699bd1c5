"""Compiling a request's AOTI packages in another process, while this one goes on serving.

A compile takes minutes, and can neither be put down nor share a process with a graph's capture. The other process loads
the model for itself, and runs the start of the request. This one then finds the packages in their store.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from optim import Options
from optim.measure.tally import summary
from zerostream.core.errors import RequestError, RunError
from zerostream.serving.runner import Placement, Runner
from zerostream.workloads.registry import WORKLOADS

STEPS = 4
"""Enough for every compiled block to be called."""
_one_at_a_time = threading.Lock()


def can_build(runner: Runner) -> bool:
    """Whether another process can load the same model by its name."""
    workload = runner.workload
    return workload.name in WORKLOADS and type(workload).__module__.startswith("zerostream.workloads.")


def build(runner: Runner, request: Any, options: Options, wanted: Callable[[], bool]) -> None:
    """Waits for its turn, and for the compile. One that has begun is finished, as the next caller may want it."""
    order = runner.workload.name, runner.workload.model, runner.placement.dtype, runner.store, request, options
    with _one_at_a_time:
        if not wanted():
            return
        process = subprocess.Popen(
            [sys.executable, "-m", "zerostream.serving.builder"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )

        def stop() -> None:
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()  # and its compilers

        atexit.register(stop)
        said = process.communicate(pickle.dumps(order))[0].decode(errors="replace").strip().rpartition("\n")[2]
        atexit.unregister(stop)
    if process.returncode:
        raise RunError(said or f"the compiler's process ended with status {process.returncode}")


@torch.no_grad()
def _main() -> None:
    name, model, dtype, store, request, options = pickle.load(sys.stdin.buffer)
    if hasattr(os, "nice"):
        os.nice(10)
    workload = WORKLOADS[name].open(model).serving(request)
    runner = Runner(workload, Placement.choose(dtype), store)
    try:
        deque(runner.run(replace(request, max_steps=min(request.max_steps, STEPS)), options), maxlen=0)
    except RequestError:  # it waits for input
        deque(runner.run(workload.example(), options), maxlen=0)


if __name__ == "__main__":
    try:
        _main()
    except Exception as error:
        print(summary(error))
        raise
