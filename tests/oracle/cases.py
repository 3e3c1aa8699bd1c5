"""What the official package is asked to say."""

from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parents[1] / "fixtures"
FRAMES = 6
CODEC_FRAMES = 110  # well past the codec's window of 72

CASES = {
    "0b6": {
        "english": {"text": "Hello world, this is a test.", "speaker": "aiden", "language": "english"},
        "auto": {"text": "Guten Tag!", "speaker": "serena", "language": "auto"},
        "dialect": {"text": "你好", "speaker": "dylan", "language": "auto"},
    },
    "1b7": {
        "instructed": {"text": "Bonjour.", "speaker": "ryan", "language": "french", "instruct": "Very happy."},
        "dialect": {"text": "你好", "speaker": "eric", "language": "chinese"},
        "no_dialect": {"text": "Hello", "speaker": "eric", "language": "english"},
    },
}

SENTENCE = {"text": "Hello world, this is a test.", "language": "english"}
DESIGNED = {**SENTENCE, "instruct": "A low voice."}
# The longer clip passes the 10 s window that the codec's encoder must not apply.
VOICE_CASES = {
    "voice_design": {"whole": DESIGNED, "streamed": {**DESIGNED, "text": "Hi!", "stream_text": True}},
    "base": {
        "embedding": {**SENTENCE, "seconds": 1.3},
        "in_context": {**SENTENCE, "seconds": 11.03, "transcript": "Good morning."},
        "embedding_streamed": {**SENTENCE, "language": "auto", "seconds": 1.3, "stream_text": True},
        "more_text_than_frames": {**SENTENCE, "seconds": 1.3, "transcript": "Good morning.", "stream_text": True},
        "more_frames_than_text": {"text": "Hi", "seconds": 1.3, "transcript": "Yes.", "stream_text": True},
    },
}


def clip(seconds):
    """A warbling tone in noise at 24 kHz, which swells and fades so that its frames differ."""
    time = np.arange(int(seconds * 24_000)) / 24_000
    tone = np.sin(2 * np.pi * (300 * time + 40 * np.sin(5 * time)))
    noise = np.random.RandomState(0).uniform(-1, 1, len(time))
    return ((0.6 * tone + 0.3 * noise) * np.sin(4 * time)).astype(np.float32)


def full_size_cases(kind):
    cases = VOICE_CASES.get(kind, CASES["0b6"])
    return {name: cases[name] for name in ("english", "whole", "embedding", "in_context") if name in cases}
