"""All 32 combinations on one loaded model: tiny on a CPU, full size on a GPU."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from optim import SWITCHES, Options
from tests.helpers import ALL, NONE, fixed, run, runner_for
from zerostream.workloads.speech import Speech

GRAPHS = ("steady_graph", "predictor_graph")


@pytest.fixture(scope="module")
def speech(device):
    return Speech("seeded" if device.type == "cuda" else "seeded-tiny")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.early
def test_each_engages_what_it_claims_and_stays_close_to_the_baseline(speech, device):
    runner, request = runner_for(speech, device), fixed(speech.request("Hello there.", seed=1), 4)
    baseline, codes = runner.engine.trace(request, NONE), {}
    for options in random.Random(0).sample(Options.combinations(), 32):
        first, second = run(runner, request, options), run(runner, request, options)
        skipped = [name for name in options.names if name in GRAPHS and device.type == "cpu"]
        for receipt in (first.receipt, second.receipt):
            assert receipt.skipped == dict.fromkeys(skipped, "CUDA graphs need a GPU"), options
            assert receipt.engaged == [name for name in options.names if name not in skipped]
            assert [name for name in SWITCHES if receipt.counters.get(name)] == receipt.engaged
        assert second.receipt.setup == {}, options

        ungraphed = replace(options, steady_graph=False, predictor_graph=False)
        for result in (first, second):
            np.testing.assert_array_equal(result.codes, codes.setdefault(ungraphed, result.codes), str(options))

        fidelity = runner.engine.fidelity(baseline, runner.engine.trace(request, options, baseline))
        print(f"{options}: KL {fidelity.kl:.2g}")
        assert fidelity.kl < (0.02 if options.fp8 else 2e-3 if device.type == "cuda" else 1e-8), options
        assert fidelity.kl > (1e-4 if options.fp8 else -1)


@pytest.mark.parametrize("residual", [1, 6e4])
@pytest.mark.slow
def test_a_huge_activation_in_the_predictor_stays_finite_and_close(speech, device, residual):
    """The trained predictor's SwiGLU product reaches 1.8e5 in layer 2, which random weights never show.

    Its residual stream then reaches 6e4. With a `residual` of 1, the ordinary activations beside it must survive too.
    """
    runner, request = runner_for(speech, device), fixed(speech.request("Hello there.", seed=1), 4)
    layer, peaks = runner.engine.model.predictor.layers[2], []
    # Copies, as the workload's own weights are shared. Two channels of opposite sign, so that one of them always fires.
    weight = layer.gate_up.weight.data = layer.gate_up.weight.clone()
    down = layer.down.weight.data = layer.down.weight.clone()
    pair = [0, 1, len(weight) // 2, len(weight) // 2 + 1]
    weight[pair] = torch.stack([weight[0], -weight[0]] * 2) * 100
    down[:, :2] = down[:, :1] / down[:, 0].abs().max() * residual / 1.8e5

    def peak():
        hook = layer.down.register_forward_pre_hook(lambda _, given: peaks.append(given[0].abs().max().item()))
        trace = runner.engine.trace(request, NONE)
        hook.remove()
        return trace, max(peaks)

    weight[pair] *= (1.8e5 / peak()[1]) ** 0.5
    baseline, reached = peak()
    assert 1e5 < reached < 5e5
    for options in (*(Options(**{name: True}) for name in SWITCHES), ALL):
        with runner.new_tally().active():
            trace = runner.engine.trace(request, options, baseline)
        assert torch.isfinite(trace.outputs).all()
        assert runner.engine.fidelity(baseline, trace).acceptable, options
