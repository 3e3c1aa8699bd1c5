"""Speech with all switches on, beside faster-qwen3-tts on the same checkpoints and the same work.

    python -m benchmarks.speech FOLDER [FOLDER ...] --peer-python PEER_ENV/bin/python

Each engine and model runs in a process of its own, one after another, so that its memory is its own.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs far away into the quiet green forest."
FRAMES = 125  # 10 s
RUNS = 5
RESULTS = Path(__file__).parent / "results" / "speech.json"


def timed(speak: Callable[[], Iterator[int]], runs: int) -> dict[str, float]:
    """`speak` yields the number of samples in each chunk as it reaches the caller. The first run is not counted."""
    firsts, factors = [], []
    for _ in range(runs + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        arrivals = [(time.perf_counter() - start, samples) for samples in speak()]
        firsts.append(arrivals[0][0] * 1e3)
        factors.append(sum(samples for _, samples in arrivals) / 24_000 / arrivals[-1][0])
    free, total = torch.cuda.mem_get_info()
    return {
        "realtime_factor": round(statistics.median(factors[1:]), 2),
        "first_audio_ms": round(statistics.median(firsts[1:]), 1),
        "gpu_memory_gb": round((total - free) / 1e9, 2),
    }


def ours(model: str) -> Iterator[dict[str, Any]]:
    from dataclasses import replace

    from optim import Options
    from zerostream.runner import Delivery
    from zerostream.speech import Speech
    from zerostream.speech.config import FRAME_SAMPLES
    from zerostream.worker import Stream, Worker

    speech, everything = Speech(model), Options.parse("all")
    worker, receipts = Worker({"speech": speech}), []

    def speak() -> Iterator[int]:
        request = replace(speech.request(TEXT, "aiden", "english", seed=0), max_steps=FRAMES, fixed_length=True)
        for event in worker.run(Stream("speech", request, everything)):
            if isinstance(event, Delivery):
                yield event.chunk.steps * FRAME_SAMPLES
        receipts.append(event)

    figures = timed(speak, RUNS)
    if receipts[-1].skipped:
        raise SystemExit(f"Not all switches engaged: {receipts[-1].skipped}")
    yield {"engine": "zerostream, all on", **figures, "weights": speech.weights, "receipt": receipts[-1].to_json()}


def peer(model: str) -> Iterator[dict[str, Any]]:
    from faster_qwen3_tts import FasterQwen3TTS

    engine = FasterQwen3TTS.from_pretrained(model)
    for size in (8, 1):

        def speak(size: int = size) -> Iterator[int]:
            length = {"max_new_tokens": FRAMES, "min_new_tokens": FRAMES}
            chunks = engine.generate_custom_voice_streaming(TEXT, "aiden", "English", chunk_size=size, **length)
            return (len(chunk[0]) for chunk in chunks)

        name = f"faster-qwen3-tts {metadata.version('faster-qwen3-tts')}, chunks of {size}"
        yield {"engine": name, **timed(speak, 2 if size > 1 else 1)}


def measure(python: str, engine: str, model: str) -> list[dict[str, Any]]:
    command = [python, "-m", "benchmarks.speech", model, "--only", engine]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [{"model": Path(model).name, **row} for row in json.loads(output.splitlines()[-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="checkpoint folders or hub ids")
    parser.add_argument("--peer-python", help="the Python of an environment with faster-qwen3-tts; without it, no peer")
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--only", choices=("ours", "peer"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(list({"ours": ours, "peer": peer}[args.only](args.models[0]))))
        return
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")

    rows = []
    for model in args.models:
        rows += measure(sys.executable, "ours", model) + (
            measure(args.peer_python, "peer", model) if args.peer_python else []
        )
    for row in rows:
        print(
            "{model:12} {engine:38} {realtime_factor:6.1f}x {first_audio_ms:7.1f} ms {gpu_memory_gb:6.2f} GB".format(
                **row
            )
        )
    about = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "date": date.today().isoformat()}
    args.out.write_text(json.dumps({**about, "text": TEXT, "frames": FRAMES, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
