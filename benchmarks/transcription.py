"""Whisper's speed: one window, many at once, and long MP3s to subtitles, with vLLM in the same run.

    python -m benchmarks.transcription [--vllm ENV/bin/python] [--use SET ...]

Both engines have random weights at large-v3-turbo's shapes, so that every window takes the same number of tokens.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import subprocess
import tempfile
import time
from collections import deque
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.transcription_peer import RATE, SECONDS, TOKENS, WINDOWS, measure
from zerostream.media.recordings import Samples, read_recording
from zerostream.serving.service import Service
from zerostream.workloads.transcription import Transcription

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "transcription.json"
SETS = ["fp8,fusion,steady_graph", "fusion,steady_graph"]


def windows(service: Service, use: str, sounds: list[Samples]) -> None:
    """From samples, as a caller of the Python API has them. One alone takes the single path."""
    whisper, handles = service.workloads["transcription"], []
    for samples in sounds:
        request = whisper.request((samples, RATE), "en", seed=0, vad=False)
        request = replace(request, max_steps=TOKENS, fixed_length=True, shared=len(sounds) > 1)
        handles.append(service.submit("transcription", request, use))
    for handle in handles:
        (receipt,) = deque(handle, 1)
        if receipt.skipped or (receipt.steps, receipt.details["windows"]) != (TOKENS, 1):
            raise SystemExit(f"{use} did other work than it was given: {receipt}")


def minute_of_mp3() -> bytes:
    """Real speech, in stereo at 44.1 kHz and 128 kbit/s. It has no header, so copies can be joined."""
    import av

    speech = np.resize(read_recording(ROOT / "examples" / "austen.wav", 44_100, 30), 60 * 44_100)
    frame = av.AudioFrame.from_ndarray(np.stack([speech, 0.7 * np.roll(speech, 9)]), "fltp", "stereo")
    frame.sample_rate, file = 44_100, io.BytesIO()
    with av.open(file, "w", "mp3", container_options={"write_xing": "0", "id3v2_version": "0"}) as container:
        stream: Any = container.add_stream("libmp3lame", 44_100, bit_rate=128_000)
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def subtitles(service: Service, use: str, content: bytes) -> dict[str, Any]:
    """With the default settings, from the file's name to its last cue. Memory is this process's peak."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        start = time.perf_counter()
        (receipt,) = deque(service.submit("transcription", {"file": file.name, "format": "srt", "seed": 0}, use), 1)
        seconds = time.perf_counter() - start
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return {
        "minutes": round(receipt.details["audio_seconds"] / 60),
        "seconds": round(seconds, 2),
        "windows": receipt.details["windows"],
        "tokens": receipt.steps,
        "host_mb": round(int(peak.split()[1]) * 1.024e-3),
        "gpu_mb": receipt.peak_memory_mb,
    }


def start(model: str) -> Service:
    whisper = Transcription(model)
    opening = len(whisper.vocabulary.opening("en", ()))
    whisper.vocabulary = replace(whisper.vocabulary, capacity=opening + TOKENS)  # random weights would never stop
    whisper.load()
    return Service({"transcription": whisper}, queue=None)


def run(service: Service, sets: list[str], minutes: list[int], count: int) -> dict[str, Any]:
    rows = [{"engine": f"zerostream, {use}", **measure(partial(windows, service, use), count)} for use in sets]
    minute, whisper = minute_of_mp3(), service.workloads["transcription"]
    _, *files = (subtitles(service, sets[0], minute * length) for length in (minutes[0], *minutes))
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    about = {"device": card, "cores": os.cpu_count(), "torch": torch.__version__, "date": date.today().isoformat()}
    work = {"model": whisper.model, "weights": whisper.weights, "seconds": SECONDS, "tokens": TOKENS, "windows": count}
    return {**about, **work, "rows": rows, "files": files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded-turbo", choices=["seeded-turbo", "seeded-tiny"])
    parser.add_argument("--use", nargs="+", default=SETS, metavar="SET", help="the first also makes the subtitles")
    parser.add_argument("--windows", type=int, default=WINDOWS, help="how many at once")
    parser.add_argument("--minutes", type=int, nargs="+", default=[6, 60], help="the MP3s' lengths")
    parser.add_argument("--vllm", metavar="PYTHON", help="the interpreter of an environment that has vLLM")
    about = "a hub id or a folder, of which vLLM reads only the config and the tokenizer"
    parser.add_argument("--vllm-model", default="openai/whisper-large-v3-turbo", help=about)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()

    peers = []
    if args.vllm:  # first, and in a process that ends, so that each engine has the GPU to itself
        with tempfile.NamedTemporaryFile("r") as answer:
            peer = [args.vllm, "-m", "benchmarks.transcription_peer", args.vllm_model, str(args.windows), answer.name]
            subprocess.run(peer, cwd=ROOT, check=True)
            peers.append(json.load(answer))
    result = run(start(args.model), args.use, args.minutes, args.windows)
    result["rows"] += peers
    args.out.write_text(written := json.dumps(result, indent=1) + "\n")
    print(written)


if __name__ == "__main__":
    main()
