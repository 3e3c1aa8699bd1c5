"""From an ablation's measurements to advice: a verdict for each switch, and the winning set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from optim.measure import ab
from optim.measure.fidelity import Fidelity
from optim.measure.report import Ablation, Arm, Context, Effect
from optim.measure.rounds import IN_PART
from optim.options import Options

WORTHWHILE = 1.02
"""A gain below this does not pay for a switch's set-up and upkeep."""


def ablation_arms(everything: Options, exhaustive: bool) -> list[Options]:
    """All off, each switch alone, each left out of `everything`, and `everything`; or every subset."""
    if exhaustive:
        return Options.combinations(everything.names)
    alone = [Options(**{name: True}) for name in everything.names]
    without = [replace(everything, **{name: False}) for name in everything.names]
    return list(dict.fromkeys([Options(), *alone, *without, everything]))


def effect(switch: str, everything: Options, arms: Mapping[Options, Arm]) -> Effect:
    alone, together = arms[Options(**{switch: True})], arms[everything]
    in_all = ab.speedup(arms[replace(everything, **{switch: False})].streaming_ms, together.streaming_ms)

    def judged(verdict: str, reason: str) -> Effect:
        gains = (
            gain if _ran(switch, arm) else ab.UNMEASURED for gain, arm in ((alone.speedup, alone), (in_all, together))
        )
        return Effect(switch, next(gains), next(gains), alone.fidelity, verdict, reason)  # type: ignore[arg-type]

    if switch in together.skipped:
        return judged("skip", f"It did not run: {together.skipped[switch]}.")
    if not alone.fidelity.acceptable:
        return judged("skip", "It moves the output too far from all-off.")
    if in_all.high < 1:
        return judged("skip", "With the others on, it slows things down.")
    if in_all.high < WORTHWHILE:
        return judged("skip", "With the others on, it adds under 2%.")
    if in_all.low > 1 and in_all.ratio >= WORTHWHILE:
        return judged("ship", "With the others on, it still makes things faster.")
    return judged("inconclusive", "With the others on, its effect is within the noise. Try a larger budget.")


def _ran(switch: str, arm: Arm) -> bool:
    return switch not in arm.skipped or arm.skipped[switch].startswith(IN_PART)


def winner(arms: Sequence[Arm]) -> Options:
    """Of the faithful sets that were measured, the smallest that comes within 2% of the fastest.

    It is not simply the switches that ship: two that stand in for each other are each worth nothing, yet one is needed.
    """
    sound = [arm for arm in arms if arm.fidelity.acceptable and (arm is arms[0] or arm.speedup.low > 1)] or [arms[0]]
    best = max(arm.speedup.ratio for arm in sound)
    close = [arm for arm in sound if arm.speedup.ratio * WORTHWHILE >= best]
    return Options.parse(min(close, key=lambda arm: (len(arm.engaged), -arm.speedup.ratio)).engaged)


def judge(
    context: Context, arms: Mapping[Options, Arm], everything: Options, floor: Fidelity | None, complete: bool = True
) -> Ablation:
    measured = list(arms.values())
    effects = [effect(switch, everything, arms) for switch in everything.names]
    return Ablation(
        context=context, arms=measured, floor=floor, effects=effects, winner=str(winner(measured)), complete=complete
    )
