"""Whisper's tokens: text, then the end token and the other controls, then a timestamp for every 20 ms of a window."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from zerostream.core.errors import RequestError
from zerostream.weights import seeded

TIMESTAMPS = 1501
TASKS = ("transcribe", "translate")


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    """Text that spells a control token stays text."""
    decode: Callable[[Sequence[int]], str]
    end: int
    start: int
    previous: int
    """Opens a prompt."""
    tasks: Mapping[str, int]
    """Those of `TASKS` that the checkpoint was trained for. The first is its default."""
    first_timestamp: int
    languages: Mapping[str, int]
    """By code. A model for English alone has none, and is told neither language nor task."""
    default_language: str | None = None
    suppressed: tuple[int, ...] = ()
    latest_start: int = 50
    """The highest timestamp that may open a window."""
    capacity: int = 448
    """The most tokens in a window, with its opening."""

    @property
    def no_speech(self) -> int:
        return self.first_timestamp - 2

    def task(self, name: str | None) -> str:
        if name is not None and name not in self.tasks:
            cause = "was not trained to translate" if self.languages else "knows only English, so it cannot translate"
            raise RequestError(f"This model {cause}: use one that was, such as openai/whisper-small or large-v3.")
        return name or next(iter(self.tasks))

    def language(self, name: str | None) -> str | None:
        """The code for a name, a code or a tag such as `en-GB`. None leaves it to be detected."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        known, key = self.languages or ("en",), (name or "").strip().lower()
        if key in ("", "auto"):
            return self.default_language if self.languages else "en"
        code = TO_LANGUAGE_CODE.get(key) or key.replace("_", "-").partition("-")[0]
        if code not in known:
            raise RequestError(f"This model does not know the language {key[:40]!r}: use auto, {', '.join(known)}.")
        return code

    def opening(self, language: str, prompt: Sequence[int], task: str | None = None) -> list[int]:
        """What the decoder is fed before each window."""
        told = [self.languages[language], self.tasks[self.task(task)]] if self.languages else []
        return [*([self.previous, *prompt] if prompt else []), self.start, *told]

    @classmethod
    def seeded(cls, size: int) -> Vocabulary:
        """For random weights, which have no tokenizer."""
        end = size - TIMESTAMPS - 9
        return cls(
            lambda text: seeded.encode(text, end),
            lambda tokens: "".join(map(seeded.spell, tokens)),
            *(end, end + 1, end + 2, dict(zip(TASKS, (end + 3, end + 6), strict=True)), size - TIMESTAMPS),
            languages={"en": end + 4, "fr": end + 5},
        )
