import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from optim import Sampling
from optim.layers.sampling import FORCING, INVALID, draw_noise, forcing_noise, penalise, sample
from tests.helpers import CPU


@pytest.mark.parametrize(
    "sampling", [Sampling(0.9, 50, 1.0, 1.05), Sampling(1.4, 0, 0.7, 1.5), Sampling(0.5, 9, 0.9, 1.0)]
)
def test_draws_equal_those_from_transformers_processors(sampling):
    generator = torch.Generator().manual_seed(1)
    processors = [
        RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k or 300),
        TopPLogitsWarper(sampling.top_p),
    ]
    settings = sampling.tensor(CPU)
    for _ in range(200):
        logits, history, noise = torch.randn(1, 300) * 2, torch.randint(300, (1, 90)), draw_noise((300,), generator)
        scores = logits
        for processor in processors:
            scores = processor(history, scores)
        seen = torch.zeros(300, dtype=torch.bool).index_fill_(0, history[0], True)
        assert sample(penalise(logits, seen, settings), noise, settings) == (scores.softmax(-1) / noise).argmax()


def test_draws_follow_the_distribution():
    wanted, generator, settings = (
        torch.tensor([0.6, 0.3, 0.1]),
        torch.Generator().manual_seed(0),
        Sampling().tensor(CPU),
    )
    draws = torch.cat([sample(wanted.log()[None], noise, settings) for noise in draw_noise((2000, 3), generator)])
    torch.testing.assert_close(draws.bincount() / 2000, wanted, atol=0.03, rtol=0)


def test_greedy_takes_the_first_of_equal_logits_whatever_the_noise():
    logits, noise = torch.tensor([[0.0, 3, 3, 1]]), torch.tensor([1e-9, 1, 1e-9, 1])
    assert sample(logits, noise, Sampling(temperature=0).tensor(CPU)) == 1


def test_forcing_reaches_a_token_that_the_model_all_but_rules_out():
    logits = torch.tensor([[90.0, -400, 0]])
    assert sample(logits, forcing_noise(torch.tensor(1), 3), FORCING.tensor(CPU)) == 1


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_draw_no_token(bad):
    assert sample(torch.tensor([[0.0, bad, 1]]), torch.ones(3), Sampling().tensor(CPU)) == INVALID


@pytest.mark.parametrize(
    "setting",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 1.5}, {"top_p": 0}, {"repetition_penalty": 0}],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match="must be"):
        Sampling(**setting)
