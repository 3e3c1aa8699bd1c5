"""Documents of 20,000, 50,000 and 500,000 characters, from the file to the finished M4B, by the command's own code.

    python -m benchmarks.books [--model seeded-1.7b]   # writes results/books.json, for `python -m benchmarks.publish`
    python -m benchmarks.books --encoding-only         # needs no GPU: the same books, from takes that are all there

Random weights never draw the end token when a speaker would, so each segment is held to 15 characters a second.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import resource
import tempfile
import time
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.voices import PROSE
from optim import Options
from zerostream.core.events import Delivery
from zerostream.media.audio_parts import cores
from zerostream.pipelines.narration.assembly import Assembly
from zerostream.pipelines.narration.pipeline import GPU_STREAMS, Narration
from zerostream.pipelines.narration.takes import Takes
from zerostream.serving.runner import default_options
from zerostream.serving.service import Service
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.cloning.clip import read_clip
from zerostream.workloads.speech.config import CODEBOOKS, FRAME_SAMPLES
from zerostream.workloads.speech.narration_request import NarrationRequest
from zerostream.workloads.speech.router import Router

ROOT = Path(__file__).parents[1]
RESULT = ROOT / "benchmarks" / "results" / "books.json"
FRAME_SECONDS = Router.step_seconds


def book(characters: int) -> str:
    """Paragraphs of one to twelve sentences, as in a novel, and a chapter every forty of them."""
    chance, sentences = random.Random(0), PROSE.replace(". ", ".|").replace("? ", "?|").strip("|").split("|")
    paragraphs = [
        f"Chapter {number // 40 + 1}"
        if number % 40 == 0
        else " ".join(chance.choices(sentences, k=chance.randint(1, 12)))
        for number in range(characters // 40 + 1)
    ]
    return "\n\n".join(paragraphs)[:characters]


def paced(router: Router, file: Path, share: float = 1.0) -> NarrationRequest:
    """`share` shortens every segment, for a warm-up that meets the same batch sizes."""
    request = router.request(file=file, seed=0)
    assert isinstance(request, NarrationRequest)
    lengths = (math.ceil(share * line.seconds / FRAME_SECONDS) for line in request.script.lines)
    segments = tuple(replace(segment, cap=frames) for segment, frames in zip(request.segments, lengths, strict=True))
    return replace(request, segments=segments, max_steps=sum(each.cap for each in segments), fixed_length=True)


def narrate(service: Service, router: Router, args: argparse.Namespace, file: Path, share: float) -> dict[str, Any]:
    out, resident = file.with_suffix(".m4b"), 0
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    request = paced(router, file, share)
    read = time.perf_counter()
    with Takes.open(out, request, None, seeded=True) as takes, Assembly.into(out, takes) as assembly:
        job: Any = Narration("speech", request, args.use, takes.kept(), args.streams)
        for event in service.run(job):
            if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                assembly.keep(event.chunk)
                if not event.chunk.steps:
                    resident = max(resident, int(Path("/proc/self/statm").read_text().split()[1]))
        spoken = time.perf_counter()
    end = time.perf_counter()
    return {
        **checked(request, out),
        "reading_seconds": round(read - start, 2),
        "generation_seconds": round(spoken - read, 2),
        "of_which_setup_seconds": round(event.setup_ms / 1e3, 2),
        "realtime_factor": round(request.cap * FRAME_SECONDS / (spoken - read), 1),
        "first_audio_ms": event.first_chunk_ms,
        "finishing_seconds": round(end - spoken, 2),
        "total_seconds": round(end - start, 2),
        "host_mb": round(resident * resource.getpagesize() / 1e6),
        "gpu_mb": round(torch.cuda.max_memory_allocated() / 1e6) if torch.cuda.is_available() else None,
        "engaged": event.engaged,
        "weights": event.weights,
        "device": event.device,
    }


def encode(router: Router, file: Path) -> dict[str, Any]:
    """Each take is a recording of real speech, over and over."""
    request, out = paced(router, file), file.with_suffix(".m4b")
    speech, codes = read_clip(ROOT / "examples" / "austen.wav"), np.empty((0, CODEBOOKS), np.int64)
    with Takes.open(out, request, None, seeded=True) as takes:
        for number, segment in enumerate(request.segments, 1):
            takes.keep(AudioChunk(0, np.resize(speech, segment.cap * FRAME_SAMPLES), codes, segment=number))
        start, before = time.perf_counter(), os.times()
        with Assembly.into(out, takes) as assembly:
            while assembly.advance():
                pass
            fed = os.times()
        seconds, after = time.perf_counter() - start, os.times()
    return {
        **checked(request, out),
        "wall_seconds": round(seconds, 2),
        "encoders_cpu_seconds": round(sum(after[2:4]) - sum(before[2:4]), 2),
        "feeding_cpu_seconds": round(sum(fed[:2]) - sum(before[:2]), 2),
        "finishing_cpu_seconds": round(sum(after[:2]) - sum(fed[:2]), 2),
    }


def checked(request: NarrationRequest, out: Path) -> dict[str, Any]:
    """A time counts only if the file holds the whole book."""
    import av

    script = request.script
    with av.open(out) as file:
        seconds, chapters = (file.duration or 0) / av.time_base, len(file.chapters())
    due = request.cap * FRAME_SECONDS + script.silence
    if abs(seconds - due) > 0.1 or chapters != len(script.chapters):
        raise SystemExit(f"The file has {seconds} s and {chapters} chapters, not {due} and {len(script.chapters)}.")
    return {"segments": len(script.lines), "speech_seconds": round(request.cap * FRAME_SECONDS)}


def measure(args: argparse.Namespace, out: Path | None) -> None:
    router = Router("seeded-tiny" if args.encoding_only else args.model)
    service, rows = Service({"speech": router}), list[dict[str, Any]]()
    about = {"cores": cores(), "load_before": round(os.getloadavg()[0], 1), "date": str(date.today())}
    if not args.encoding_only:
        about |= {"model": Path(args.model).name, "streams": args.streams, "torch": torch.__version__}

    def run(characters: int, share: float = 1.0) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder) / "book.txt").write_text(book(characters))
            return encode(router, file) if args.encoding_only else narrate(service, router, args, file, share)

    if not args.encoding_only:
        run(min(60_000, max(args.characters)), share=0.15)
    for characters in args.characters:
        rows.append({"characters": characters, **run(characters)})
        print(json.dumps(rows[-1]), flush=True)
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
            out.write_text(json.dumps({**about, "books": rows}, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="seeded-1.7b")
    parser.add_argument("--use", type=Options.parse, default=default_options(Router()))
    parser.add_argument("--characters", type=int, nargs="+", default=[20_000, 50_000, 500_000])
    parser.add_argument("--streams", type=int, default=GPU_STREAMS)
    parser.add_argument("--encoding-only", action="store_true")
    parser.add_argument("--out", type=Path, help="write the result here")
    args = parser.parse_args()
    measure(args, args.out or (None if args.encoding_only else RESULT))


if __name__ == "__main__":
    main()
