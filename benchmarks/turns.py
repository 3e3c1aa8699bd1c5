"""How often each kind of turn detection cuts in too early, and how long it waits.

    apt install pocketsphinx-testdata && pip install piper-tts pocketsphinx
    python -m benchmarks.turns

Sentences in real and synthesised voices are heard whole, and with a hesitation: a silence between two of their words.
PocketSphinx finds those places, so they are model-labelled. Times are positions in the audio, without computing.
"""

from __future__ import annotations

import argparse
import json
import random
from collections.abc import Iterator
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

import zerostream
from benchmarks import programme
from benchmarks.programme import RATE
from zerostream.media.recordings import Samples, from_array
from zerostream.pipelines.conversation import messages as m

RESULTS = Path(__file__).parent / "results" / "turns.json"
DETECTIONS: dict[str, dict[str, Any]] = {
    "server_vad, 200 ms": {"turn_detection": "server_vad", "silence_ms": 200},
    "server_vad, 500 ms": {"turn_detection": "server_vad"},
    "semantic_vad": {"turn_detection": "semantic_vad"},
}
SENTENCES, HESITATIONS = 30, (0.3, 0.6, 1.0, 1.5)
WORDS = ("Yes.", "No.", "Okay.", "Stop.", "Tuesday.")
LEAD, TAIL = 0.5, 4.5
Recording = tuple[Samples, float]
"""With the second at which its last word ends."""


def sentences(draw: random.Random) -> Iterator[tuple[Recording, Recording]]:
    """Whole, and with a hesitation."""
    for number, (samples, text) in enumerate(islice(programme.clips(draw), SENTENCES)):
        words, pause = programme.aligned(samples, text), HESITATIONS[number % len(HESITATIONS)]
        at, end = round(draw.choice(words[len(words) // 4 : -1])[2] * RATE), words[-1][2]
        fade = np.minimum(1, np.abs(np.arange(len(samples)) - at) / 160, dtype=np.float32)  # or the cut would click
        yield (samples, end), (np.insert(samples * fade, at, np.zeros(round(pause * RATE))), end + pause)


def one_word_answers() -> Iterator[Recording]:
    from piper import PiperVoice, SynthesisConfig

    patterns = [f"*-{name}-medium.*" for name in programme.VOICES]
    folder = Path(snapshot_download(programme.PIPER, revision=programme.REVISION, allow_patterns=patterns))
    for voice in map(PiperVoice.load, sorted(folder.rglob("*-medium.onnx"))[: len(patterns)]):
        for word in WORDS:
            (made,) = voice.synthesize(word, SynthesisConfig(noise_scale=0, noise_w_scale=0))
            samples = from_array(made.audio_float_array, made.sample_rate, RATE)
            yield samples, float(np.flatnonzero(np.abs(samples) > 0.03)[-1] / RATE)


def noises(noise: np.random.Generator) -> Iterator[Any]:
    """Made by formula: knocks, a rasp with a throat's resonances, a beep, hiss and chords."""
    time = np.arange(RATE // 2) / RATE
    for _ in range(4):
        white, bands = noise.normal(size=len(time)), np.fft.rfftfreq(len(time), 1 / RATE)
        throat = sum(np.exp(-(((bands - noise.uniform(0.8, 1.2) * hz) / 200) ** 2)) for hz in (500, 1400, 2500))
        yield np.tile(np.sin(2 * np.pi * noise.uniform(80, 300) * time) * np.exp(-60 * time), 3)
        yield np.tile(np.fft.irfft(np.fft.rfft(white) * throat) * np.exp(-12 * time), 2)
        yield np.sin(2 * np.pi * noise.uniform(400, 2000) * time)
        yield white
        yield programme.background("music", 2 * RATE, noise)


def turn_ends(model: Any, samples: Samples, detection: dict[str, Any]) -> list[float]:
    sound = np.pad(samples / np.abs(samples).max() / 2, (round(LEAD * RATE), round(TAIL * RATE)))
    with model.call(responds=False, language="en", **detection) as call:
        if call.settings.notes:
            raise SystemExit(call.settings.notes[0])
        call.hear(sound + np.random.default_rng(0).normal(0, 1e-3, len(sound)), RATE)
        call.send(m.Clear())
        events = iter(lambda: isinstance(event := next(call), m.Acknowledged) or event, True)
        return [event.seconds - LEAD for event in events if isinstance(event, m.SpeechStopped)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="which judges short sounds")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    # A sentence's words decide nothing, so those are given to the cheapest model.
    hearing, deaf = (
        zerostream.load("conversation", f"transcription={name},text=seeded-tiny,speech=seeded-tiny")
        for name in (args.whisper, "seeded-tiny")
    )
    whole, hesitant = zip(*sentences(random.Random(0)), strict=True)
    sets = {"whole": (deaf, whole), "hesitant": (deaf, hesitant), "one_word": (hearing, tuple(one_word_answers()))}
    sounds, rows = list(noises(np.random.default_rng(0))), []
    for name, detection in DETECTIONS.items():
        row: dict[str, Any] = {"detection": name}
        for kind, (model, recordings) in sets.items():
            found = [[at - end for at in turn_ends(model, samples, detection)] for samples, end in recordings]
            waits = [1e3 * ends[-1] for ends in found if ends]
            row[kind] = {
                "recordings": len(found),
                "early": sum(len(ends) > 1 for ends in found),
                "missed": len(found) - len(waits),
                "wait_ms": np.percentile(waits, (50, 95)).round().tolist(),
            }
        row["noises"] = {
            "recordings": len(sounds),
            "turns": sum(bool(turn_ends(hearing, each, detection)) for each in sounds),
        }
        print(json.dumps(row), flush=True)
        rows.append(row)
    result = {"date": date.today().isoformat(), "whisper": args.whisper, "rows": rows}
    args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
