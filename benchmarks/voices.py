"""Cloned voices and long text, all on: first audio from a saved voice, and 2,000 against 20,000 characters.

    python -m benchmarks.voices [--model seeded-base]

Random weights never draw the end token when a speaker would, so each segment is held to an ordinary speaking pace.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import tempfile
import time
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optim import Options
from zerostream.core.events import Delivery
from zerostream.serving.jobs import StreamJob
from zerostream.serving.service import Service
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.cloning.voice import Voice, read_voice
from zerostream.workloads.speech.config import SAMPLE_RATE
from zerostream.workloads.speech.request import SpeechRequest

PROSE = (
    "The lighthouse keeper counted the ships each night. One evening there was one too many, and it carried no "
    "lights at all. Who would sail so close to the rocks in the dark? She put on her coat and went down to the shore. "
)
CHARACTERS_A_SECOND = 15
FRAME_SECONDS = Speech.step_seconds
HEAD_START = 0.15
"""Seconds between the first chunk and the start of playback, as in the page's player."""
RUNS = 5
RESULTS = Path(__file__).parent / "results" / "voices.json"


def prose(characters: int) -> str:
    return (PROSE * (characters // len(PROSE) + 1))[:characters]


def paced(speech: Speech, characters: int, voice: Voice) -> SpeechRequest:
    request = speech.request(prose(characters), language="english", voice=voice, seed=0)
    frames = [math.ceil(len(each.text) / CHARACTERS_A_SECOND / FRAME_SECONDS) for each in request.segments]
    segments = tuple(replace(each, cap=cap) for each, cap in zip(request.segments, frames, strict=True))
    return replace(request, segments=segments, max_steps=sum(frames), fixed_length=True)


class Bench:
    def __init__(self, model: str, options: Options, folder: Path) -> None:
        self.speech, self.options, self.folder = Speech(model), options, folder
        self.worker = Service({"speech": self.speech})

    def saved_voice(self, seconds: float, in_context: bool) -> Path:
        noise = np.random.default_rng(0).uniform(-0.3, 0.3, int(seconds * SAMPLE_RATE)).astype(np.float32)
        voice = self.speech.clone(noise, prose(int(seconds * CHARACTERS_A_SECOND)) if in_context else None)
        path = self.folder / f"{seconds}-{in_context}.safetensors"
        path.write_bytes(voice.dumps())
        return path

    def speak(self, characters: int, voice: Path) -> dict[str, Any]:
        """Timed at the caller, from before the voice file is read and the text is split."""
        start, arrivals, memory = time.perf_counter(), [], []
        request = paced(self.speech, characters, read_voice(voice))
        for event in self.worker.run(StreamJob("speech", request, self.options)):
            if isinstance(event, Delivery):
                arrivals.append((time.perf_counter() - start, event.steps * FRAME_SECONDS))
                memory.append(torch.cuda.memory_reserved() / 1e6)
        if event.skipped:
            raise SystemExit(f"Not all switches engaged: {event.skipped}")
        times, heard = np.transpose(arrivals)
        # How much sound the player still holds as each chunk comes.
        margins = times[0] + HEAD_START + heard[:-1] - times[1:]
        half = len(memory) // 2
        return {
            "characters": characters,
            "segments": len(request.segments),
            "first_audio_ms": round(times[0] * 1e3, 1),
            "seconds": round(times[-1], 3),
            "audio_seconds": round(heard[-1], 2),
            "realtime_factor": round(heard[-1] / times[-1], 2),
            "underruns": int((margins < 0).sum()),
            "least_margin_ms": round(margins.min() * 1e3, 1),
            "reserved_mb": {"first_half": round(max(memory[:half])), "second_half": round(max(memory[half:]))},
            "setup_ms": event.setup_ms,
        }

    def first_audio(self, name: str, voice: Path) -> dict[str, Any]:
        _, *warm = (self.speak(60, voice)["first_audio_ms"] for _ in range(RUNS + 1))
        return {"voice": name, "first_audio_ms": statistics.median(warm), "slowest_ms": max(warm)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded-base", help="a Base model (default: 0.6B on random weights)")
    parser.add_argument("--use", type=Options.parse, default="all", help="the switches (default: all)")
    parser.add_argument("--characters", type=int, default=20_000, help="the long text; the short one is a tenth of it")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.model, args.use, Path(folder))
        voices = {"speaker embedding": bench.saved_voice(10, in_context=False)}
        voices |= {f"in context, {seconds} s": bench.saved_voice(seconds, in_context=True) for seconds in (30, 10)}
        firsts = [bench.first_audio(name, voice) for name, voice in voices.items()]
        voice = voices["in context, 10 s"]
        bench.speak(min(600, args.characters // 10), voice)  # a whole segment's prompt needs a larger graph
        short, long = (bench.speak(characters, voice) for characters in (args.characters // 10, args.characters))

    for row in firsts:
        print("{voice:20} first audio {first_audio_ms:6.1f} ms (slowest {slowest_ms:.1f})".format(**row))
    for row in (short, long):
        print(
            "{characters:6,} characters    {seconds:6.2f} s  {realtime_factor:5.1f}x  {underruns} underruns  "
            "{reserved_mb[first_half]} then {reserved_mb[second_half]} MB".format(**row)
        )
    growth = round(long["seconds"] / short["seconds"], 2)
    print(f"Ten times the text took {growth} times as long.")
    about = {
        "model": Path(args.model).name,
        "weights": bench.speech.weights,
        "switches": str(args.use),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "torch": torch.__version__,
        "date": date.today().isoformat(),
    }
    args.out.parent.mkdir(parents=True, exist_ok=True)
    content = {**about, "first_audio": firsts, "long_text": [short, long], "growth": growth}
    args.out.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
