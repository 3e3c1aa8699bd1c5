"""The sentence that a newcomer decides from."""

from dataclasses import replace

import pytest

from optim import Speedup
from optim.measure.budget import Budget, Pace
from optim.measure.fidelity import Fidelity
from zerostream.compare.recorded import recorded
from zerostream.compare.tables import CPU_CAVEAT, basis, cut_short, decision, markdown, notes

pytest.importorskip("pydantic")

FLOOR = Fidelity(True, 9, kl=0.001, top1=0.98)


@pytest.mark.parametrize(
    ("speedup", "fidelity", "floor", "expected"),
    [
        (
            (2, 1.9, 2.1),
            Fidelity(True, 9, kl=0.012, top1=0.9),
            FLOOR,
            "B (all) is 2.00× as fast as A (none), and their outputs differ by 12 times BF16's own error, "
            "with the same top token 90.0% of the time (98.0% for BF16 against float32).",
        ),
        (
            (0.8, 0.7, 0.9),
            Fidelity(True, 9, kl=0),
            FLOOR,
            "A (none) is 1.25× as fast as B (all), and their outputs do not",
        ),
        (
            (1.1, 0.9, 1.3),
            Fidelity(False, 9),
            FLOOR,
            "is detectably faster, and the difference between their outputs is not",
        ),
        ((2, 1.9, 2.1), Fidelity(False, 9, kl=0.3), None, "differ by KL 0.3, which is too far to trust."),
        (
            (2, 1.9, 2.1),
            Fidelity(True, 1, latent_error=0.05),
            Fidelity(True, 1, latent_error=0.02),
            "by 2.5 times BF16",
        ),
    ],
)
def test_it_names_the_faster_arm_and_measures_the_cost_by_bf16(speedup, fidelity, floor, expected):
    report = replace(recorded("comparison")["speech"], speedup=Speedup(*speedup), fidelity=fidelity, floor=floor)
    assert expected in decision(report)


def test_an_ablation_gives_its_winners_figure_and_a_cpu_its_caveat():
    report = recorded()["speech"]
    (winner,) = (arm for arm in report.arms if arm.switches == report.winner)
    assert f"{winner.speedup.ratio:#.3g}× as fast as all off" in decision(report)
    assert decision(replace(report, winner="none")).startswith("No set of switches")
    assert CPU_CAVEAT not in notes(report)
    assert CPU_CAVEAT in notes(replace(report, context=replace(report.context, device="cpu")))


def test_a_verdict_says_how_little_it_rests_on():
    report = recorded("comparison")["speech"]
    arms = [replace(arm, fidelity=replace(arm.fidelity, steps=1)) for arm in report.arms]
    brief = replace(report, arms=arms, context=replace(report.context, steps=5, rounds=4, step_name="token"))
    assert basis(brief) == "The speed rests on 4 rounds of 5 tokens, and the fidelity on 1 token."
    assert all(f"{decision(each)} {basis(each)}" in markdown(each) for each in (brief, recorded()["speech"]))


def test_samples_that_were_cut_short_say_why():
    report, ended = recorded("comparison")["speech"], {"stop_reason": "end_token"}
    whole = replace(report, a=ended, b=ended, context=replace(report.context, notes=[]))
    assert cut_short(whole) == []
    assert cut_short(replace(whole, b={"stop_reason": "max_frames"})) == [
        "These samples were cut short at the frame limit."
    ]
    budget = Budget(1)
    budget.fit("the outputs", 100, "frame", 1, [Pace(0, 1000)])
    (said,) = cut_short(replace(whole, context=replace(whole.context, notes=budget.notes)))
    assert "shortened from 100 to" in said
