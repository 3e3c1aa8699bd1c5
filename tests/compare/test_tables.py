"""The sentence that a newcomer decides from."""

from dataclasses import replace

import pytest

from optim import Speedup
from optim.measure.fidelity import Fidelity
from zerostream.compare.recorded import recorded
from zerostream.compare.tables import CPU_CAVEAT, decision, notes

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
