"""Where the time goes with many streams of speech, through the service but without HTTP.

    python -m benchmarks.profile_load [--model seeded-1.7b] [--streams 128]

Chained kernels overlap, so each is charged only the time by which it ends after those before it on its CUDA stream.
"""

from __future__ import annotations

import argparse
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.load import FRAMES, WORDS
from optim import Options
from zerostream.core.handle import Handle
from zerostream.serving.service import Service
from zerostream.serving.warm import Warm
from zerostream.workloads.batch import Batch
from zerostream.workloads.readback import Readback
from zerostream.workloads.speech import Speech

RESULTS = Path(__file__).parent / "results" / "profile_load.json"
SHOWN = 9


def measure(service: Service, streams: int, options: Options) -> dict[str, Any]:
    request = service.workloads["speech"].request(" ".join(WORDS[:20]), max_frames=FRAMES, path="batched")
    handles, spent, calls = list[Handle](), Counter[str](), Counter[str]()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start, result = time.perf_counter(), function(*args)
            spent[name] += time.perf_counter() - start  # type: ignore[assignment]
            calls[name] += 1
            return result

        return call

    def keep_up(seconds: float, ramp: bool = False) -> tuple[int, float]:
        """The steps taken meanwhile, and the seconds that the scheduler waited for the GPU."""
        start, before = time.perf_counter(), (calls["step"], spent["wait"])
        while (share := (time.perf_counter() - start) / seconds) < 1:
            handles[:] = [handle for handle in handles if not handle.done.is_set()]
            missing = round(streams * (share if ramp else 1)) - len(handles)
            handles.extend(service.submit("speech", request, options) for _ in range(missing))
            time.sleep(0.005)
        return calls["step"] - before[0], spent["wait"] - before[1]

    with (
        patch.object(Batch, "step", timed("step", Batch.step)),
        patch.object(Readback, "wait", timed("wait", Readback.wait)),
    ):
        keep_up(0.5 + streams / 150, ramp=True)
        steps, waited = keep_up(1)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            profiled, _ = keep_up(0.25)
            service.close()
    micros, frontiers = Counter[str](), defaultdict[int, float](float)
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        label = re.split(r"[<(]", re.sub(r"^void |\(anonymous namespace\)::", "", kernel.name))[0].split("::")[-1]
        micros[label] += kernel.time_range.end - max(frontiers[kernel.device_resource_id], kernel.time_range.start)
        frontiers[kernel.device_resource_id] = kernel.time_range.end
    top = micros.most_common(SHOWN)
    top.append(("all others", micros.total() - sum(each for _, each in top)))
    return {
        "streams": streams,
        "step_ms": round(1e3 / steps, 2),
        "host_ms": round(1e3 * (1 - waited) / steps, 2),
        "kernels": [[label.strip(), round(each / profiled / 1e3, 2)] for label, each in top],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded-1.7b")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    speech, options = Speech(args.model), Options.parse("fp8,fusion,steady_graph,predictor_graph")
    service = Service({"speech": speech})
    list(service.run(Warm("speech", speech.example(), options)))
    result = {"device": torch.cuda.get_device_name(), "model": args.model, **measure(service, args.streams, options)}
    print(json.dumps(result))
    args.out.write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
