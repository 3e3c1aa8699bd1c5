"""The library's budget, on the clock of the job that is running."""

from optim.measure import budget
from optim.measure.budget import DEFAULT_SECONDS, MAX_SECONDS, MIN_STEPS, Pace, plural
from zerostream.core import clock

__all__ = ["DEFAULT_SECONDS", "MAX_SECONDS", "MIN_STEPS", "Budget", "Pace", "plural"]


class Budget(budget.Budget):
    """It also stops while other jobs have their turns."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds, clock.current().now)
