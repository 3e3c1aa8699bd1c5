"""Video at full size with all switches off and all on, through the worker, with decoding and H.264 encoding.

python -m benchmarks.video [--model seeded]
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from datetime import date
from pathlib import Path
from typing import Any

import torch

from optim import Options
from zerostream.compare.jobs import ALL, applicable
from zerostream.core.events import Delivery
from zerostream.serving.jobs import Stream
from zerostream.serving.service import Worker
from zerostream.workloads.video import Video
from zerostream.workloads.video.config import BLOCK_FRAMES, WINDOW_BLOCKS

PROMPT = "A red fox trots through deep, fresh snow in a birch forest at sunrise, and the camera tracks alongside it."
BLOCKS = 14  # 10 s
RUNS = 3
RESULTS = Path(__file__).parent / "results" / "video.json"


def measure(worker: Worker, video: Video, options: Options, decoder: str, runs: int) -> dict[str, Any]:
    """Times are taken as chunks reach the caller. A short run comes first, to pay for the set-up."""
    firsts, rates = [], []
    for blocks in (WINDOW_BLOCKS + 1, *[BLOCKS] * runs):
        job = Stream("video", video.request(PROMPT, blocks=blocks, decoder=decoder, seed=0), options)
        torch.cuda.empty_cache()
        start, arrivals = time.perf_counter(), []
        for event in worker.run(job):
            if isinstance(event, Delivery):
                arrivals.append(time.perf_counter() - start)
        steady = arrivals[WINDOW_BLOCKS - 1 :]
        firsts.append(arrivals[0] * 1e3)
        rates.append((len(steady) - 1) * BLOCK_FRAMES / (steady[-1] - steady[0]))
    if event.skipped:
        raise SystemExit(f"Not all switches engaged: {event.skipped}")
    return {
        "engine": f"zerostream, all {'on' if options.names else 'off'}",
        "decoder": decoder,
        "frames_per_second": round(statistics.median(rates[1:]), 1),
        "first_frames_ms": round(statistics.median(firsts[1:]), 1),
        "gpu_memory_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
        "runs": runs,
        "receipt": event.to_json(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded", help="a folder, a hub id, or seeded (the default)")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")

    video = Video(args.model)
    video.load()
    worker, everything, rows = Worker({"video": video}), applicable(ALL, video), []
    # In order of the memory that they need, since the worker keeps what it has built.
    for options, decoder, runs in ((Options(), "taehv", RUNS), (everything, "taehv", RUNS), (everything, "wan", 1)):
        rows.append(measure(worker, video, options, decoder, runs))
        line = "{engine:20} {decoder:6} {frames_per_second:5.1f} fps {first_frames_ms:6.0f} ms {gpu_memory_gb:5.1f} GB"
        print(line.format(**rows[-1]), flush=True)
    about = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "date": date.today().isoformat()}
    work = {"model": video.model, "weights": video.weights, "prompt": PROMPT, "blocks": BLOCKS}
    args.out.write_text(json.dumps({**about, **work, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
