"""Documents of 20,000, 50,000 and 500,000 characters, from the request to the last take on disk.

    python -m benchmarks.books [--model seeded-1.7b] [--encode 500000]

Random weights never draw the end token when a speaker would, so each segment is held to 15 characters a second.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import resource
import tempfile
import time
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from benchmarks.voices import PROSE
from optim import Options
from zerostream.core.events import Delivery
from zerostream.pipelines.narration.mixing import timeline
from zerostream.pipelines.narration.pipeline import GPU_STREAMS, Narration
from zerostream.pipelines.narration.takes import Takes
from zerostream.serving.runner import default_options
from zerostream.serving.service import Service
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.narration_request import NarrationRequest
from zerostream.workloads.speech.router import Router

FRAME_SECONDS = Router.step_seconds
COLUMNS = {
    "characters": "Characters",
    "segments": "Segments",
    "speech_seconds": "Speech, s",
    "generation_seconds": "Generation, s",
    "realtime_factor": "Times real time",
    "first_audio_ms": "First chunk, ms",
    "encoding_seconds": "M4B encoding, s",
    "host_mb": "Host memory, MB",
    "gpu_mb": "GPU memory, MB",
}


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


def narrate(worker: Service, args: argparse.Namespace, characters: int, share: float = 1.0) -> dict[str, Any]:
    """`share` shortens every segment, for a warm-up that meets the same batch sizes."""
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder) / "book.txt", Path(folder) / "book.m4b"
        file.write_text(book(characters))
        start = time.perf_counter()
        request = worker.workloads["speech"].request(file=file, seed=0)
        reading = time.perf_counter() - start
        assert isinstance(request, NarrationRequest)
        lengths = [math.ceil(share * line.seconds / FRAME_SECONDS) for line in request.script.lines]
        segments = tuple(
            replace(segment, cap=frames) for segment, frames in zip(request.segments, lengths, strict=True)
        )
        request = replace(request, segments=segments, max_steps=sum(lengths), fixed_length=True)
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        with Takes.open(out, request, None, seeded=True) as takes:
            start, resident = time.perf_counter(), 0
            job: Any = Narration("speech", request, args.use, {}, args.streams)
            for event in worker.run(job):
                if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                    takes.keep(event.chunk)
                    if not event.chunk.steps:
                        resident = max(resident, int(Path("/proc/self/statm").read_text().split()[1]))
            seconds, start, encoding = time.perf_counter() - start, time.perf_counter(), None
            assert list(takes.kept().values()) == lengths
            if share == 1 and characters <= args.encode:
                takes.write(out, timeline(request.script, lengths))
                encoding = round(time.perf_counter() - start, 2)
    return {
        "characters": characters,
        "segments": len(lengths),
        "speech_seconds": round(sum(lengths) * FRAME_SECONDS),
        "reading_seconds": round(reading, 2),
        "generation_seconds": round(seconds, 2),
        "of_which_setup_seconds": round(event.setup_ms / 1e3, 2),
        "realtime_factor": round(sum(lengths) * FRAME_SECONDS / seconds, 1),
        "first_audio_ms": event.first_chunk_ms,
        "encoding_seconds": encoding,
        "host_mb": round(resident * resource.getpagesize() / 1e6),
        "gpu_mb": round(torch.cuda.max_memory_allocated() / 1e6) if torch.cuda.is_available() else None,
        "engaged": event.engaged,
        "weights": event.weights,
        "device": event.device,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="seeded-1.7b")
    parser.add_argument("--use", type=Options.parse, default=default_options(Router()))
    parser.add_argument("--characters", type=int, nargs="+", default=[20_000, 50_000, 500_000])
    parser.add_argument("--streams", type=int, default=GPU_STREAMS)
    parser.add_argument("--encode", type=int, default=20_000, metavar="N", help="encode those of up to N characters")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "books.json")
    args = parser.parse_args()

    worker, rows = Service({"speech": Router(args.model)}), list[dict[str, Any]]()
    narrate(worker, args, min(60_000, max(args.characters)), share=0.15)
    about = {
        "model": Path(args.model).name,
        "streams": args.streams,
        "torch": torch.__version__,
        "date": str(date.today()),
    }
    args.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"| {' | '.join(COLUMNS.values())} |\n{'|---' * len(COLUMNS)}|")
    for characters in args.characters:
        rows.append(row := narrate(worker, args, characters))
        cells = ("" if row[name] is None else f"{row[name]:,}" for name in COLUMNS)
        print(f"| {' | '.join(cells)} |", flush=True)
        args.out.write_text(json.dumps({**about, "books": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
