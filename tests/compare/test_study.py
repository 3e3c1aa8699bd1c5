"""Comparisons and ablations of a workload whose every cost is known, on a simulated clock."""

import random
import time

import pytest
import torch

from optim import Options
from optim.measure import tally
from tests.helpers import ALL, NONE, fixed, runner_for
from zerostream.compare import Ablate, Ablation, Compare, Outputs, verdicts
from zerostream.core.engine import Engine, Trace
from zerostream.core.events import Ending, Status, Step
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.workloads.speech import Speech
from zerostream.workloads.text.engine import TextChunk


class Simulated(Workload, Engine):
    """A step takes `cost(options)` seconds. The first use of `aoti` compiles for a minute."""

    name, step_name, step_functions, model, weights = "simulated", "step", (), "simulated", "trained"

    def __init__(self, monkeypatch, cost, wrong=None):
        self.cost, self.wrong, self.now, self.compiled, self.runs = cost, wrong, 0.0, None, []
        self.random = random.Random(0)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def request(self):
        return Request(seed=0, max_steps=200)

    example = request

    def gpu_seconds(self, request, options):
        return request.max_steps * self.cost(options)

    def load(self):
        self.now += 0.1

    def start(self, *_):
        return self

    def join(self, chunks):
        return "".join(chunk.text for chunk in chunks)

    def stream(self, request, options):
        self.runs.append((options, request))
        if options.aoti and not self.compiled:
            with tally.setup("compile") as self.compiled:
                self.now += 60
        if options.aoti:
            tally.use(self.compiled)
        jitter = self.random.gauss(1, 0.002)
        for _ in range(request.max_steps):
            self.now += self.cost(options) * jitter
            for name in options.names:
                tally.count(name)
            yield Step()
            yield TextChunk(1, "x")
        return Ending("max_steps")

    def trace(self, request, options, forced=None):
        self.now += self.cost(options) * request.max_steps
        logits = torch.arange(4.0).repeat(request.max_steps, 1)
        return Trace(torch.zeros(1), -logits if self.wrong in options.names else logits)

    def finish(self, job):
        return list(job.run(runner_for(self)))


def baseline_90_ms(options):
    return 0.003 if options.names else 0.09


@pytest.mark.parametrize("budget", [8, 20, 60])
def test_a_comparison_fits_its_budget_and_says_what_it_shortened(monkeypatch, budget):
    world = Simulated(monkeypatch, baseline_90_ms)
    events = world.finish(Compare("", world.request(), budget=budget))
    report, notes = events[-1], " ".join(events[-1].context.notes)
    assert 0.6 * budget < world.now - 60 <= budget
    assert f"the timed runs were shortened from 128 to {report.context.steps} steps" in notes
    assert "compiling took 60 s, outside the budget" in notes
    assert report.speedup.low < 30 < report.speedup.high
    assert report.break_even_steps == pytest.approx(60 / 0.087, rel=0.01)
    assert (report.arms[0].step_p50_ms, report.arms[1].setup_ms) == pytest.approx((90, 60_000), rel=0.01)

    progress = [event.done for event in events if isinstance(event, Status)]
    assert progress == sorted(progress)
    assert next(event for event in events if isinstance(event, Outputs)).a == "x" * report.a["steps"]
    timed = world.runs[-2 * report.context.rounds :]
    assert [options for options, _ in timed[:8]] == [NONE, ALL, ALL, NONE] * 2
    assert {request for _, request in timed} == {fixed(world.request(), report.context.steps)}


def test_fast_arms_still_leave_time_for_the_slow_floor(monkeypatch):
    world = Simulated(monkeypatch, baseline_90_ms)
    report = world.finish(Compare("", world.request(), ALL, ALL))[-1]
    assert world.now - 60 <= 20
    assert (report.speedup.detectable, report.break_even_steps) == (False, None)


def test_a_budget_that_cannot_be_kept_is_owned_up_to(monkeypatch):
    world = Simulated(monkeypatch, lambda options: 1.0)
    assert "over the budget" in world.finish(Compare("", world.request(), NONE, NONE, 5))[-1].context.notes[-1]


def test_verdicts_and_the_winning_set(monkeypatch):
    """aoti and fusion stand in for each other, fp8 is slow, and the predictor graph is fast but wrong."""

    def cost(on):
        return 0.02 / (2 if on.aoti or on.fusion else 1) * (1.3 if on.fp8 else 1) / (3 if on.steady_graph else 1)

    world = Simulated(monkeypatch, lambda on: cost(on) / (2 if on.predictor_graph else 1), wrong="predictor_graph")
    reports = [
        event for event in world.finish(Ablate("", world.request(), exhaustive=True)) if isinstance(event, Ablation)
    ]
    assert [report.complete for report in reports] == [False] * (len(reports) - 1) + [True]
    effects = {effect.switch: effect for effect in reports[-1].effects}
    assert [name for name, effect in effects.items() if effect.verdict == "ship"] == ["steady_graph"]
    assert (effects["aoti"].alone.ratio, effects["aoti"].in_all.ratio) == pytest.approx((2, 1), rel=0.01)
    assert "under 2%" in effects["fusion"].reason
    assert effects["fp8"].alone.high < 1
    assert "slows things down" in effects["fp8"].reason
    assert "too far" in effects["predictor_graph"].reason
    assert reports[-1].winner in ("aoti,steady_graph", "fusion,steady_graph")


def test_a_gain_lost_in_noise_is_inconclusive(monkeypatch):
    noise = random.Random(1)
    world = Simulated(monkeypatch, lambda options: noise.uniform(0.01, 1.0))
    report = world.finish(Ablate("", world.request(), Options(fp8=True)))[-1]
    assert (report.effects[0].verdict, report.winner) == ("inconclusive", "none")


def test_an_ablation_has_each_switch_alone_and_left_out():
    assert sorted(len(arm.names) for arm in verdicts.ablation_arms(ALL, False)) == [0, *[1] * 5, *[4] * 5, 5]


def test_speech_gets_fidelity_by_codebook_beside_the_floor(comparison):
    assert len(comparison.fidelity.codebooks) == len(comparison.floor.codebooks) == 16
    assert comparison.fidelity.kl > comparison.floor.kl > 0


@pytest.mark.gpu
def test_on_a_gpu_memory_and_launches_are_each_arms_own():
    speech = Speech("seeded")
    job = Compare("", speech.request("Hello there.", max_frames=4, seed=0), NONE, ALL, 5)
    plain, tuned = list(job.run(runner_for(speech, torch.device("cuda"))))[-1].arms
    assert plain.launches_per_step == plain.kernels_per_step > 2000
    assert tuned.launches_per_step < 30 < 108 * 5 < tuned.kernels_per_step < 1000
    assert tuned.peak_memory_mb - plain.peak_memory_mb > 500  # the FP8 copy, which all-off does not need
