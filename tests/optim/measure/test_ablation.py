import time

import numpy as np
import pytest
import torch
from torch import nn

import optim
from optim import Options
from optim.accelerator.trial import Trial
from optim.measure.budget import Budget
from optim.measure.report import snippet
from optim.measure.rounds import rounds
from tests.optim.accelerator.test_generate import PROMPTS, chat_model
from tests.optim.accelerator.test_stock import Stack, generating, tallied
from zerostream.compare import report as reports
from zerostream.compare import tables


def test_an_ablation_of_generate_judges_prints_saves_and_gives_code(device, tmp_path):
    model, ids = chat_model(device=device), PROMPTS[1:2].to(device)
    state = torch.get_rng_state()
    report = optim.ablate(model, lambda m: m.generate(ids, max_new_tokens=6, do_sample=True), "fp8,fusion", budget=0.1)
    assert torch.equal(torch.get_rng_state(), state)
    assert (report.context.steps, report.context.step_name, report.context.rounds) == (6, "token", 4)
    kl = {arm.switches: arm.fidelity.kl for arm in report.arms}
    assert kl["none"] <= kl["fusion"] < 1e-6 < kl["fp8"] < 0.05
    assert [",".join(arm.engaged) or "none" for arm in report.arms] == list(kl)
    assert all(word in str(report) for word in ("fp8", "fusion", "KL", "×", f"Winning set: {report.winner}"))

    pytest.importorskip("pydantic")
    report.save(tmp_path / "report.json")
    assert reports.load(tmp_path / "report.json") == report
    assert report.snippet in tables.markdown(report)


def test_the_snippet_runs_as_printed_and_engages_its_switches():
    scope = {"model": chat_model()}
    exec(snippet(Options.parse("int8,fusion")), scope)
    assert {"int8", "fusion"} <= tallied(scope["fast"].generate, PROMPTS[1:2], max_new_tokens=3)[1].counts.keys()


def test_a_switch_that_is_faster_wins_unless_it_moves_the_output():
    def quick_in_8_bits(self, x):
        time.sleep(0.1 if type(self.body[0][0]) is nn.Linear else 0.01)
        return x

    model, x = Stack(quick_in_8_bits), torch.randn(4, 8)
    report = optim.ablate(model, lambda m: m(x), "int8", budget=0.1)
    assert (report.winner, report.effects[0].verdict) == ("int8", "ship")
    report = optim.ablate(model, lambda m: {"chaos": [(m(x) * 1e5).sin().numpy()]}, "int8", budget=0.1)
    assert (report.winner, report.effects[0].reason) == ("none", "It moves the output too far from all-off.")


def test_a_switch_that_did_not_run_has_no_speed_up():
    """Any switch moves this model onto our decoder, so its arm is faster or slower all the same."""
    report = optim.ablate(
        chat_model(), lambda m: m.generate(PROMPTS[1:2], max_new_tokens=2), "steady_graph", budget=0.1
    )
    (row,) = (line for line in str(report).splitlines() if line.startswith("steady_graph"))
    assert ("It did not run" in row, "×" in row, report.winner) == (True, False, "none")


def test_a_beam_search_is_compared_step_by_step():
    ids = torch.tensor([[3, 4, 5]])
    report = optim.ablate(generating("t5"), lambda m: m.generate(ids, num_beams=2, max_length=4), "int8", budget=0.1)
    assert 0 < report.arms[1].fidelity.kl < 0.05


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ("a cat", "a dog", 1),
        (torch.tensor([1, 2, 3, 9]), torch.tensor([1, 2, 3, 4]), 0.25),
        (torch.tensor([-torch.inf, 3.0]), torch.tensor([-torch.inf, 2.0]), 0.5),
        (np.full((2, 2), 101, np.uint8), np.full((2, 2), 100, np.uint8), 0.01),
        ([1.0, torch.tensor(torch.nan)], [1.0, torch.tensor(1.0)], None),
        (torch.ones(2), torch.ones(3), None),
    ],
)
def test_outputs_of_any_kind_are_compared(found, expected, error):
    fidelity = Trial(found).fidelity(Trial(expected))
    assert (fidelity.latent_error, fidelity.acceptable) == (pytest.approx(error), error == 0.01)


@pytest.mark.parametrize(
    ("given", "words"),
    [({"run": lambda m: None}, "nothing to compare"), ({"use": "none"}, "at least one"), ({"budget": 0}, "budget")],
)
def test_an_ablation_that_could_show_nothing_is_refused(given, words):
    with pytest.raises(ValueError, match=words):
        optim.ablate(Stack(), **{"run": lambda m: m(torch.ones(8)), "use": "int8", **given})


def test_rounds_go_forwards_and_backwards_in_pairs_while_they_fit():
    orders = []
    for order in rounds(2, Budget(7, now=lambda: len(orders))):
        orders.append(list(order))
    assert orders == [[0, 1], [1, 0]] * 3
