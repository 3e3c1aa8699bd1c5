"""One decoding of a window: what an engine is asked to do, and what came of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from optim.layers.sampling import INVALID
from zerostream.core.errors import RunError
from zerostream.workloads.readback import NOT_FINITE
from zerostream.workloads.transcription.features import AudioWindow


@dataclass(eq=False)
class Attempt:
    """An engine feeds each part of `opening`, draws after each, and then draws on."""

    window: AudioWindow | None
    opening: list[list[int]]
    limit: int
    end: int
    seek: int = 0
    temperature: float = 0.0
    key: int = 0
    asks_language: bool = False
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    language: int | None = None
    no_speech: float | None = None
    over: bool = False
    retry: bool = False

    @property
    def draws(self) -> int:
        return self.limit + self.asks_language

    @property
    def avg_logprob(self) -> float:
        return sum(self.logprobs) / max(1, len(self.tokens))

    def take(self, token: float, logprob: float, no_speech: float) -> None:
        """A row of `TimestampRules.choose`."""
        if token == INVALID:
            raise RunError(NOT_FINITE)
        if self.no_speech is None:
            self.no_speech = math.exp(no_speech)
        if self.asks_language and self.language is None:
            self.language = int(token)
        else:
            self.tokens.append(int(token))
            self.logprobs.append(logprob)
        self.over = token == self.end or len(self.tokens) == self.limit
