import math
import random

import pytest
import torch
from scipy import stats

import optim
from optim.measure import ab
from optim.measure.fidelity import divergence


class DriftingMachine:
    """A clock, and work whose cost wanders, trends and jitters as a shared GPU's does."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now, self.level, self.trend = 0.0, 0.0, self.random.gauss(0, 0.005)

    def work(self, cost):
        self.level += self.trend + self.random.gauss(0, 0.01)
        self.now += cost * math.exp(self.level + self.random.gauss(0, 0.02))

    def compare(self, cost_of_b, pairs):
        return optim.compare(lambda: self.work(1), lambda: self.work(cost_of_b), pairs=pairs, clock=lambda: self.now)

    def times(self, count):
        found = []
        for _ in range(count):
            start = self.now
            self.work(1)
            found.append(self.now - start)
        return found


@pytest.mark.parametrize("pairs", [4, 8, 12])
def test_a_against_itself_claims_a_winner_in_at_most_7_percent_of_trials(pairs):
    assert sum(DriftingMachine(seed).compare(1, pairs).detectable for seed in range(1000)) <= 70


def test_that_drift_does_fool_timing_a_and_then_b():
    machines = map(DriftingMachine, range(1000))
    assert sum(ab.speedup(machine.times(8), machine.times(8)).detectable for machine in machines) > 400


def test_a_planted_10_percent_gain_is_found_and_its_interval_covers_it():
    found = [DriftingMachine(seed).compare(1 / 1.1, 8) for seed in range(1000)]
    assert sum(speedup.low > 1 for speedup in found) >= 990
    assert sum(speedup.low <= 1.1 <= speedup.high for speedup in found) >= 930


def test_arms_take_turns():
    calls = []
    optim.compare(lambda: calls.append("A"), lambda: calls.append("B"), pairs=4, warmup=0)
    assert "".join(calls) == "ABBAABBA"


@pytest.mark.parametrize("pairs", [2, 3, 4, 5, 6, 7, 12, 50])
def test_the_interval_is_scipys_paired_t_interval(pairs):
    a, b = (torch.rand(pairs).double() + 1 for _ in "ab")
    found, expected = ab.speedup(a.tolist(), b.tolist()), stats.ttest_rel(a.log(), b.log()).confidence_interval()
    assert (math.log(found.low), math.log(found.high)) == pytest.approx(tuple(expected), abs=2e-4)


def test_wording():
    assert str(ab.Speedup(1.01, 0.98, 1.04)).startswith("no detectable difference")
    assert "slower" in str(ab.Speedup(0.5, 0.4, 0.6))
    assert str(ab.Speedup(2, 1.9, 2.1)).startswith("2.00× as fast (")


def test_break_even():
    assert (ab.break_even(1000, 30), ab.break_even(-5, 30), ab.break_even(1000, -1)) == (34, 0, None)


def test_divergence_is_scipys_relative_entropy():
    reference, candidate = torch.randn(2, 50, 7).double()
    reference[:, 0] = candidate[:, 0] = -torch.inf
    expected = stats.entropy(reference.softmax(-1), candidate.softmax(-1), axis=-1)
    found = divergence(reference, candidate)
    assert (found.kl, found.kl_p99) == pytest.approx((expected.mean(), stats.scoreatpercentile(expected, 99)))
    assert found.top1 == sum(p.argmax() == q.argmax() for p, q in zip(reference, candidate, strict=True)).item() / 50
