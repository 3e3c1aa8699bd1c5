"""A search that looks only where greedy decoding was unsure.

From such a token on, its segment is written again with the next likeliest token in its place. That rival is given up
as soon as it cannot win, which is usually after a few tokens.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

from zerostream.workloads.transcription.attempt import Attempt

LEAST_DOUBT = 0.3
"""The probability that a token must have left to all the others, to get a rival."""
SAME_END = 25
"""Timestamps, which is 0.5 s. A rival that closes its segment further off may be likelier only for saying less."""
MOST_WORK = 2
"""Tokens that a window's rivals may draw, for each of its own."""


@dataclass(eq=False, kw_only=True)
class Rival(Attempt):
    """Other words for those of the `original` from `place` up to the timestamp at `last`.

    An engine goes back to `position` in the sequence that it holds, feeds `follows`, and draws anything but `barred`.
    """

    original: Attempt
    place: int
    last: int

    @property
    def position(self) -> int:
        return sum(map(len, self.original.opening)) + self.place - 1

    @property
    def follows(self) -> int:
        return self.original.tokens[self.place - 1]

    @property
    def barred(self) -> int:
        return self.original.tokens[self.place]

    @property
    def won(self) -> bool:
        """One that fell behind was stopped before it could close its segment."""
        *words, closing = self.tokens
        return bool(words) and closing > self.end and abs(closing - self.original.tokens[self.last]) <= SAME_END

    def take(self, token: float, logprob: float, no_speech: float) -> None:
        if not self.tokens:  # the draw shared out only what the barred token had left
            logprob += math.log(_doubt(self.original, self.place))
        super().take(token, logprob, no_speech)
        # Once it has come back to two of the original's tokens, the rest would be alike, so it must lead by then.
        tokens, ends = self.original.tokens, range(self.place + 2, self.last)
        rejoined = next((end for end in ends if tokens[end - 2 : end] == self.tokens[-2:]), self.last)
        self.over |= token > self.end or sum(self.logprobs) <= sum(self.original.logprobs[self.place : rejoined])


def revised(
    attempt: Attempt, segments: Sequence[tuple[int, int]], log: Callable[[Rival], None]
) -> Generator[Rival, None, Attempt]:
    """The greedy `attempt` with the words of each rival that won. `segments` are the places of their timestamps.

    It works backwards, so the engine still has the keys and values of all that comes before each rival.
    """
    room = MOST_WORK * len(attempt.tokens)
    for first, last in reversed(segments):
        for place in reversed(range(first + 1, last)):
            tokens, logprobs = attempt.tokens, attempt.logprobs
            if not room or _doubt(attempt, place) < max(LEAST_DOUBT, math.exp(sum(logprobs[place:last]))):
                continue
            limit = min(room, attempt.limit - place - len(tokens[last + 1 :]))
            log(rival := Rival(None, [], limit, attempt.end, original=attempt, place=place, last=last))
            yield rival
            room -= len(rival.tokens)
            if rival.won:
                attempt = replace(
                    attempt,
                    tokens=tokens[:place] + rival.tokens[:-1] + tokens[last:],
                    logprobs=logprobs[:place] + rival.logprobs[:-1] + logprobs[last:],
                )
                last += len(attempt.tokens) - len(tokens)
    return attempt


def _doubt(attempt: Attempt, place: int) -> float:
    return 1 - math.exp(attempt.logprobs[place])
