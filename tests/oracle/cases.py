"""What the official package is asked to say."""

from pathlib import Path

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
