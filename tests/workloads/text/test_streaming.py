from dataclasses import replace

import pytest
import torch

from optim import Options
from tests.helpers import ALL, NONE, fixed, run, runner_for
from zerostream.workloads.text import Text


def test_one_seed_gives_one_text_and_a_switch_that_does_not_apply_says_so(device, tuned):
    text = Text("seeded-tiny")
    runner, request = runner_for(text, device), fixed(text.request("Hello", seed=1), 12)
    options = replace(tuned, predictor_graph=True)
    cold, other, warm = (run(runner, replace(request, seed=seed), options).receipt for seed in (1, 2, 1))
    assert cold.details["text"] == warm.details["text"] != other.details["text"]
    assert (warm.steps, warm.weights, warm.setup) == (12, "seeded", {})
    assert list(warm.skipped) == ["predictor_graph"]
    assert "does not apply" in warm.skipped["predictor_graph"]


def test_the_end_token_ends_the_reply_at_any_position(device, tuned):
    text = Text("seeded-tiny")
    runner, request = runner_for(text, device), text.request("Hello", seed=1, max_tokens=5)
    tokens = runner.engine.trace(request, tuned).choices.tolist()
    for length, token in enumerate(tokens):
        runner.engine.config = replace(text.config, end_tokens=(token,))
        receipt = run(runner, request, tuned).receipt
        assert (receipt.stop_reason, receipt.details["text"]) == ("end_token", text.chat.decode(tokens[:length]))


def test_a_switch_that_never_came_into_use_is_not_engaged():
    text = Text("seeded-tiny")
    receipt = run(runner_for(text), text.request("Hello", max_tokens=1), Options(fp8=True)).receipt
    assert (receipt.engaged, list(receipt.skipped)) == ([], ["fp8"])


@pytest.mark.gpu
def test_all_on_at_smollm2_shapes_matches_the_baseline_and_the_graph_changes_no_token():
    text = Text("seeded")
    runner, request = runner_for(text, torch.device("cuda")), fixed(text.request("Hello there", seed=1), 160)
    graphed, eager = (run(runner, request, options).receipt for options in (ALL, replace(ALL, steady_graph=False)))
    assert graphed.engaged == ["aoti", "fp8", "fusion", "steady_graph"]
    assert graphed.counters["dependent_launch"] > 0
    assert graphed.details["text"] == eager.details["text"]
    baseline = runner.engine.trace(request, Options(steady_graph=True))
    assert runner.engine.fidelity(baseline, runner.engine.trace(request, ALL, baseline)).kl < 0.02
    assert run(runner, fixed(request, 8), NONE).receipt.counters == {}
