"""From an ablation's measurements to advice, as the library gives it."""

from optim.measure.report import snippet
from optim.measure.verdicts import WORTHWHILE, ablation_arms, effect, judge, winner

__all__ = ["WORTHWHILE", "ablation_arms", "effect", "judge", "snippet", "winner"]
