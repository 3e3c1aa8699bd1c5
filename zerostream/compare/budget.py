"""The library's budget, on the clock of the job that is running."""

from optim.measure import budget
from zerostream.core import clock


class JobBudget(budget.Budget):
    """It also stops while other jobs have their turns."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds, clock.current().now)
