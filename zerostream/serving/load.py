"""What a kind of stream has lately cost, from which the scheduler knows how many it can keep fed."""

from __future__ import annotations

MEMORY_SECONDS = 0.5
"""Of the scheduler's time, after which what went before counts half."""


class LoadMeter:
    def __init__(self) -> None:
        self.spent = self.made = 0.0
        """Seconds of the scheduler's time, and the seconds that the output made in them lasts."""

    def spend(self, seconds: float) -> None:
        self.spent += seconds
        if self.spent > MEMORY_SECONDS:
            self.spent, self.made = self.spent / 2, self.made / 2

    @property
    def load(self) -> float:
        """The share of the scheduler's time that one such stream needs, or 0 until that is known."""
        return self.spent / self.made if self.made else 0.0
