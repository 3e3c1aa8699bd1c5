"""A test recording whose words and times are known: real and synthesised voices, with pauses, noise and music.

The real voices are those of Debian's pocketsphinx-testdata, and the others are Piper's. PocketSphinx aligns each clip
with its known words before any noise is added, so the times are model-labelled, by a model that is no kin of Whisper.
"""

from __future__ import annotations

import json
import random
import re
import wave
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import snapshot_download

from zerostream.media.recordings import Samples, from_array, read_recording

RATE = 16_000
REAL = Path("/usr/share/pocketsphinx/test/data")
PIPER, REVISION = "rhasspy/piper-voices", "787e2bde51f316fdd6727dbe37b765f37c766413"
VOICES = ("ljspeech", "john", "kristin", "norman")
SCENES = ("clean", "hiss", "clean", "music", "rumble")
"""What is behind the speech, in turn, 15 dB below it. Between two scenes it goes on alone, and louder."""


class Programme(NamedTuple):
    sentences: Path
    """Nothing is said twice, or an engine that reads its own earlier text could copy from it."""
    voices: tuple[str, ...]
    seed: int
    real: bool
    """Whether a real clip comes before every tenth sentence."""


TEST = Programme(Path(__file__).with_suffix(".txt"), VOICES, 0, real=True)
TUNING = Programme(Path(__file__).with_suffix(".tuning.txt"), ("bryce", "john", "kristin", "norman"), 1, real=False)
"""Settings are chosen on this one, so that the test stays a test."""


def build(path: Path, programme: Programme) -> None:
    """Write the WAV, and beside it each word with its start and end, as JSON."""
    draw, noise = random.Random(programme.seed), np.random.default_rng(programme.seed)
    voiced, scenes, parts, words = clips(draw, programme), cycle(SCENES), list[Samples](), list[Any]()
    while spoken := list(islice(voiced, draw.randint(5, 10))):
        offset = sum(map(len, parts))
        scene, kind = [np.zeros(round(draw.choice([2, 5, 9, 14, 35]) * RATE), np.float32)], next(scenes)
        for samples, text in spoken:
            at = (offset + sum(map(len, scene))) / RATE
            words += [(word, round(at + start, 2), round(at + end, 2)) for word, start, end in aligned(samples, text)]
            pause = np.zeros(round(draw.choice([0.1, 0.2, 0.4, 0.8, 1.5, 3]) * RATE), np.float32)
            scene += [samples * (0.05 * draw.uniform(0.6, 1.4) / samples.std()), pause]
        behind = background(kind, sum(map(len, scene)), noise) * 0.05 * 10 ** (-15 / 20)
        behind[: len(scene[0]) - RATE] *= 3
        parts.append(np.concatenate(scene) + behind)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(_pcm(np.concatenate(parts)))
    path.with_suffix(".json").write_text(json.dumps(words))


def clips(draw: random.Random, programme: Programme = TEST) -> Iterator[tuple[Samples, str]]:
    from piper import PiperVoice, SynthesisConfig

    files = [f"*-{name}-medium.*" for name in programme.voices]
    folder = Path(snapshot_download(PIPER, revision=REVISION, allow_patterns=files))
    voices = [PiperVoice.load(file) for name in programme.voices for file in folder.rglob(f"*-{name}-medium.onnx")]
    real = [
        (listing.with_name(f"{name}.wav"), text)
        for listing in (REAL / "librivox" / "transcription", REAL / "cards" / "cards.transcription")
        for text, name in re.findall(r"<s>(.*)</s> \((.*)\)", listing.read_text())
    ]
    for number, text in enumerate(programme.sentences.read_text().splitlines()):
        if programme.real and number % 10 == 0:
            yield read_recording(real[number // 10][0], RATE, 30), real[number // 10][1]
        settings = SynthesisConfig(length_scale=draw.uniform(0.9, 1.1), noise_scale=0, noise_w_scale=0)
        (made,) = draw.choice(voices).synthesize(text, settings)
        yield from_array(made.audio_float_array, made.sample_rate, RATE), text


def aligned(samples: Samples, text: str) -> list[tuple[str, float, float]]:
    from pocketsphinx import Decoder

    said, decoder = re.findall(r"[a-z']+", text.lower()), Decoder(samprate=RATE, lm=None, bestpath=False)
    decoder.set_align_text(" ".join(said))
    decoder.start_utt()
    decoder.process_raw(_pcm(np.pad(samples / np.abs(samples).max() / 2, (0, RATE // 4))), full_utt=True)
    decoder.end_utt()
    found = [each for each in decoder.seg() if each.word[0].isalpha()]
    return [(word, each.start_frame / 100, (each.end_frame + 1) / 100) for word, each in zip(said, found, strict=True)]


def background(kind: str, length: int, noise: np.random.Generator) -> Samples:
    sound = noise.normal(size=length)
    if kind == "rumble":
        sound = np.fft.irfft(np.fft.rfft(sound) / (np.fft.rfftfreq(length, 1 / RATE) + 40), length)
    elif kind == "music":  # plucked chords, over a drum
        time = np.arange(RATE // 2) / RATE
        pitches = 110 * 2 ** (noise.choice([0, 3, 5, 7, 10, 12, 15, 17, 19], (length // len(time) + 1, 3)) / 12)
        notes = sum(np.sin(2 * np.pi * n * pitches[..., None] * time).sum(1) / n for n in range(1, 7))
        sound = (notes * np.exp(-4 * time)).ravel()[:length] + sound * np.resize(np.exp(-40 * time), length)
    return (sound / sound.std() * (0.03 if kind == "clean" else 1)).astype(np.float32)


def _pcm(samples: Samples) -> bytes:
    return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()
