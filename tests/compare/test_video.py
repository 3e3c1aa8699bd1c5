"""Comparing a workload that takes several slow steps to settle."""

import time
from dataclasses import dataclass

import pytest

from optim import Options
from tests.compare.test_study import Simulated
from tests.helpers import NONE, runner_for
from zerostream.compare import Ablate, Compare, report
from zerostream.compare.tables import markdown
from zerostream.core.events import Step
from zerostream.core.requests import Request
from zerostream.workloads.text.engine import TextChunk
from zerostream.workloads.video import Video


@dataclass(frozen=True, kw_only=True)
class Steady(Request):
    pass


class Settles(Simulated):
    """Steps take half as long until it has settled, which only a steady request has."""

    steady_note, fidelity_steps = "Steady.", 1

    def steady(self, request):
        return Steady(seed=request.seed, max_steps=request.max_steps)

    def stream(self, request, options):
        settled, cost = isinstance(request, Steady), self.cost
        if settled:
            yield from (Step(), TextChunk(0, ""))
        self.cost = lambda on: cost(on) / (1 if settled else 2)
        ending = yield from super().stream(request, options)
        self.cost = cost
        return ending


@pytest.mark.parametrize("job", [Compare, Ablate])
def test_slow_steps_are_timed_in_the_steady_state_within_the_default_budget(job, monkeypatch):
    world = Settles(monkeypatch, lambda on: 0.24 if on.fusion else 0.33)
    world.inapplicable = {"predictor_graph": "does not apply"}
    found = world.finish(job("", world.request()))[-1]
    assert time.perf_counter() - 60 <= 20
    off, on = found.arms[0], found.arms[-1]
    assert (off.steps_per_second, on.steps_per_second) == pytest.approx((1 / 0.33, 1 / 0.24), rel=0.01)
    assert (off.first_chunk_ms, on.first_chunk_ms) == pytest.approx((165, 120), rel=0.01)
    assert "Steady." in found.context.notes


def test_a_video_comparison_reports_latent_error_and_psnr(tmp_path):
    pytest.importorskip("av")
    video = Video("seeded-tiny")
    runner = runner_for(video)
    *_, found = Compare("", video.request("a river", blocks=3, seed=0), NONE, Options(fp8=True), 2).run(runner)
    assert runner.engine.context.window.full
    assert 0 < found.floor.latent_error < found.fidelity.latent_error < 0.05
    assert 30 < found.fidelity.psnr < 80
    (tmp_path / "saved.json").write_text(found.dumps())
    text = markdown(report.load(tmp_path / "saved.json"))
    assert f"| B against A | {found.fidelity.latent_error:.2%} | {found.fidelity.psnr:.1f} dB |" in text
