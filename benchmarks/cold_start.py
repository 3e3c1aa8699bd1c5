"""From a cold ZeroGPU worker's grant to the client's first audio, all on, with the disk caches filled.

    python -m benchmarks.cold_start [--model seeded]

`app.py` runs under the real `spaces` package, against the tests' stand-in for the scheduler, on this machine's GPU.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from gradio_client import Client

from benchmarks.work import SENTENCE, Row
from tests.space.platform import zero_gpu

RESULTS = Path(__file__).parent / "results" / "cold_start.json"
RUNS = 3


def cold_request(client: Client, scheduler: Any) -> Row:
    """One frame only, so that the receipt's set-up is just what comes before the first audio."""
    os.kill(scheduler.workers[-1], signal.SIGKILL)
    time.sleep(1)
    job = client.submit(SENTENCE, use="all", max_frames=1, api_name="/speech_stream")
    while not (job.done() or any(message["type"] == "chunk" for message in job.outputs())):
        time.sleep(0.002)
    total = (time.monotonic() - scheduler.received("/schedule")[-1].time) * 1e3
    receipt = job.result()["receipt"]
    parts = {**receipt["setup"], "first frame": receipt["first_chunk_ms"]}
    return {
        "total_ms": total,
        "parts_ms": {"fork, CUDA start and delivery": total - sum(parts.values()), **parts},
        "receipt": receipt,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        zero_gpu(Path(folder), True, ZEROSTREAM_MODELS=f"speech={args.model}") as running,
    ):
        url, scheduler = running
        client = Client(url, verbose=False)
        runs = [cold_request(client, scheduler) for _ in range(RUNS)]
    totals = [round(run["total_ms"]) for run in runs]
    typical = runs[totals.index(statistics.median_low(totals))]
    result = {
        **{key: typical["receipt"][key] for key in ("device", "model", "weights")},
        "totals_ms": totals,
        "parts_ms": {part: round(ms) for part, ms in typical["parts_ms"].items()},
    }
    print(json.dumps(result))
    args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
