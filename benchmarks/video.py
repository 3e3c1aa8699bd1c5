"""Video at full size, through the service, with decoding and H.264 encoding.

    python -m benchmarks.video [--model seeded]

All off and all on, at two sizes, with fp8_attention, with the Wan VAE, and with the process capped at 16 GB.
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import time
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from optim import Options
from zerostream.compare.jobs import ALL, applicable
from zerostream.core.events import Delivery
from zerostream.serving.jobs import StreamJob
from zerostream.serving.service import Service
from zerostream.workloads.video import Video
from zerostream.workloads.video.config import BLOCK_FRAMES, WINDOW_BLOCKS

PROMPT = "A red fox trots through deep, fresh snow in a birch forest at sunrise, and the camera tracks alongside it."
BLOCKS = 14  # 10 s
RUNS = 2
CAP = 16e9
RESULTS = Path(__file__).parent / "results" / "video.json"


def measure(worker: Service, video: Video, options: Options, decoder: str, size: str, runs: int) -> dict[str, Any]:
    """Times are taken as chunks reach the caller. A short run comes first, to pay for the set-up."""
    firsts, rates = [], []
    for blocks in (WINDOW_BLOCKS + 1, *[BLOCKS] * runs):
        job = StreamJob("video", video.request(PROMPT, blocks=blocks, decoder=decoder, size=size, seed=0), options)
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
        "engine": f"zerostream, all {'on' if options.names else 'off'}{', with fp8_attention' * options.fp8_attention}",
        "decoder": decoder,
        "size": size,
        "memory": event.details["memory"],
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
    worker, everything = Service({"video": video}), applicable(ALL, video)
    # In order of the memory that they need, since the worker keeps what it has built.
    courses = [(Options(), "taehv", "832x480", 1), (everything, "taehv", "832x480", RUNS)]
    courses += [(everything, "taehv", "640x368", RUNS)]
    courses += [(replace(everything, fp8_attention=True), "taehv", size, RUNS) for size in ("832x480", "640x368")]
    courses += [(everything, "wan", "832x480", 1)]
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
    capped = measure(Service({"video": video}), video, *courses[1])
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(1.0)
    rows = [
        *(measure(worker, video, *course) for course in courses),
        {**capped, "engine": "zerostream, all on, capped at 16 GB"},
    ]
    for row in rows:
        print(*(row[key] for key in row if key != "receipt"))
    about = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "date": date.today().isoformat()}
    work = {"model": video.model, "weights": video.weights, "prompt": PROMPT, "blocks": BLOCKS}
    args.out.write_text(json.dumps({**about, **work, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
