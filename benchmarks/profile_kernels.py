"""Where the GPU's time goes with every switch on.

    python -m benchmarks.profile_kernels speech=seeded text=seeded-1.7b video=seeded

Chained kernels overlap, so each is charged only the time by which it ends after everything before it.
"""

from __future__ import annotations

import argparse
import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.work import SENTENCE, Row
from optim import Options, Store
from zerostream.core.events import Delivery
from zerostream.serving.runner import Placement, Runner
from zerostream.workloads.registry import WORKLOADS

RESULTS = Path(__file__).parent / "results" / "profile.json"
STEPS = {"speech": (31, 63), "text": (100, 132), "video": (7, 9)}
"""The profile covers the steps between these."""
SHOWN = 8


@torch.no_grad()
def kernel_times(name: str, model: str) -> Row:
    workload, (first, last) = type(WORKLOADS[name]).create(model), STEPS[name]
    request = replace(workload.request(SENTENCE, seed=0), max_steps=last + 2, fixed_length=True)
    runner = Runner(workload.serving(request), Placement.choose(None), Store())
    list(runner.run(request, Options.parse("all")))
    profiler = profile(activities=[ProfilerActivity.CUDA])
    for event in runner.run(request, Options.parse("all")):
        if isinstance(event, Delivery) and event.steps in (first, last):
            torch.cuda.synchronize()
            (profiler.start if event.steps == first else profiler.stop)()

    micros: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    frontier = 0.0
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        label = re.split(r"[<(]", re.sub(r"^void |\(anonymous namespace\)::|_\d+$", "", kernel.name))[0].split("::")[
            -1
        ][:48]
        micros[label] += kernel.time_range.end - max(frontier, kernel.time_range.start)
        calls[label] += 1
        frontier = kernel.time_range.end
    top = [label for label, _ in micros.most_common(SHOWN)]
    groups = {**{label: [label] for label in top}, "all others": [label for label in micros if label not in top]}
    per_step = [
        [group, *(round(sum(counter[label] for label in labels) / (last - first), 1) for counter in (calls, micros))]
        for group, labels in groups.items()
    ]
    return {"workload": name, "model": model, "step_name": workload.step_name, "kernels": per_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="WORKLOAD=MODEL")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    profiles = [kernel_times(*model.split("=", 1)) for model in args.models]
    for found in profiles:
        print(
            found["workload"], found["model"], *("\n  {:50}{:8} calls{:10} µs".format(*row) for row in found["kernels"])
        )
    args.out.write_text(json.dumps({"device": torch.cuda.get_device_name(), "profiles": profiles}) + "\n")


if __name__ == "__main__":
    main()
