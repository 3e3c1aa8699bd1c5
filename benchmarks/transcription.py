"""Whisper against transformers with a static cache and torch.compile, on the same weights and in the same run.

python -m benchmarks.transcription [--model seeded] [--use SET ...]
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from zerostream.serving.service import Service
from zerostream.workloads.transcription import Transcription, loader
from zerostream.workloads.transcription.parameters import TranscriptionParameters
from zerostream.workloads.transcription.transcript import SAMPLE_RATE, TranscriptionRequest

SECONDS, TOKENS, ROUNDS = 30, 100, 7
"""One window, with about the tokens that half a minute of speech has."""
SETS = ["none", "steady_graph", "fusion,steady_graph", "fp8,fusion,steady_graph"]
RESULTS = Path(__file__).parent / "results" / "transcription.json"


def stock(whisper: Transcription, samples: np.ndarray, device: torch.device) -> Callable[[], None]:
    """It is spared the rules for timestamps, which would only slow it, and delivers its tokens at the end."""
    model, vocabulary = loader.load_stock(whisper.config, whisper.source)[0], whisper.vocabulary
    model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    opening = [*vocabulary.opening("en", ()), vocabulary.first_timestamp - 1]
    settings = transformers.GenerationConfig(
        max_new_tokens=TOKENS, cache_implementation="static", decoder_start_token_id=vocabulary.start
    )
    model.generation_config = settings  # which has no end token

    extract = transformers.WhisperFeatureExtractor(whisper.config.num_mel_bins)
    features = extract(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features.to(device, model.dtype)

    def transcribe() -> None:
        prompt = torch.tensor([opening], device=device)
        tokens = transformers.GenerationMixin.generate(model, features, settings, decoder_input_ids=prompt)[0].tolist()
        if len(tokens) != len(opening) + TOKENS:
            raise SystemExit(f"transformers made {len(tokens) - len(opening)} tokens, not {TOKENS}.")
        if device.type == "cuda" and not hasattr(model, "_compiled_call"):
            raise SystemExit("transformers did not compile its step, so this would not be a fair peer.")

    return transcribe


def ours(service: Service, request: TranscriptionRequest, use: str) -> Callable[[], None]:
    def transcribe() -> None:
        *_, receipt = service.submit("transcription", request, use)
        if receipt.skipped or receipt.steps != TOKENS:
            raise SystemExit(f"{use} made {receipt.steps} tokens, and skipped {receipt.skipped}.")

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded", help="a folder, a hub id, or seeded (the default)")
    parser.add_argument("--use", nargs="+", default=SETS, metavar="SET", help="our sets of switches")
    parser.add_argument("--alone", action="store_true", help="leave transformers out, and its minute of compiling")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    whisper = Transcription(args.model)
    samples = np.random.default_rng(0).normal(0, 0.1, SECONDS * SAMPLE_RATE).astype(np.float32)
    request = whisper.check(TranscriptionParameters(language="en", seed=0, vad=False), samples)
    request = replace(request, max_steps=TOKENS, fixed_length=True)
    whisper.load()
    service = Service({"transcription": whisper})
    peer = f"transformers {transformers.__version__}, static cache and torch.compile"
    engines = {} if args.alone else {peer: stock(whisper, samples, device)}
    engines |= {f"zerostream, {use}": ours(service, request, use) for use in args.use}

    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(2 + ROUNDS):  # the first two rounds pay for the set-up
        for name, transcribe in engines.items():
            start = time.perf_counter()
            transcribe()
            times[name].append(round((time.perf_counter() - start) * 1e3, 2))
    rows: list[dict[str, Any]] = []
    for name, taken in times.items():
        ms = statistics.median(taken[2:])
        rows.append({"engine": name, "ms": ms, "realtime_factor": round(SECONDS * 1e3 / ms), "runs_ms": taken[2:]})
        print(f"{name:58} {ms:8.1f} ms {rows[0]['ms'] / ms:6.2f}x   (set-up {taken[0] / 1e3:.0f} s)")
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    about = {"device": card, "torch": torch.__version__, "date": date.today().isoformat()}
    work = {"model": whisper.model, "weights": whisper.weights, "seconds": SECONDS, "tokens": TOKENS}
    args.out.write_text(json.dumps({**about, **work, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
