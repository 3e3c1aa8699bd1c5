"""The search where greedy decoding was unsure: its rules with dictated tokens, and its engines against transformers."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from optim import Options
from tests.helpers import run, runner_for
from tests.workloads.speech.recordings import AUSTEN, AUSTEN_WORDS
from zerostream.core.events import Step
from zerostream.media.recordings import read_recording
from zerostream.workloads.transcription import hearing
from zerostream.workloads.transcription.attempt import Attempt
from zerostream.workloads.transcription.rivals import revised

END, OPEN, CLOSE = 99, 100, 300
UNSURE = [(OPEN, 1), (1, 1), (2, 0.5), (3, 0.8), (4, 1), (5, 1), (6, 0.75), (CLOSE, 0.1), (END, 1)]
"""Tokens with their probabilities. Only the 2 gets a rival, whose words must have more than 0.3 in all."""


def revise(greedy, *rivals):
    """The tokens that are kept, and how many each rival drew before it was stopped."""
    attempt, logged = Attempt(None, [[0]], 50, END), []
    for token, probability in greedy:
        attempt.take(token, math.log(probability), 0)
    stamps = [at for at, token in enumerate(attempt.tokens) if token >= OPEN]
    kept = []

    def search():
        kept.append((yield from revised(attempt, list(zip(stamps[::2], stamps[1::2], strict=False)), logged.append)))

    for rival, draws in zip(search(), rivals, strict=True):
        for token, probability in draws:
            if not rival.over:
                rival.take(token, math.log(probability), 0)
        assert rival.over
    assert attempt.tokens == [token for token, _ in greedy], "the transcript may still be counting them"
    return kept[0].tokens, [len(rival.tokens) for rival in logged]


@pytest.mark.parametrize(
    ("draws", "words", "drawn"),
    [
        ([(7, 0.8), (8, 0.9), (CLOSE + 25, 0.01)], [1, 7, 8], 3),
        ([(7, 0.8), (8, 0.7), (CLOSE, 1)], None, 2),
        ([(7, 0.8), (8, 0.9), (CLOSE - 26, 1)], None, 3),
        ([(7, 0.8), (END, 1)], None, 2),
        ([(CLOSE, 1)], None, 1),
        ([(7, 0.7), (4, 1), (5, 1), (6, 1), (CLOSE, 1)], None, 3),
        ([(7, 0.9), (4, 1), (5, 1), (6, 1), (CLOSE, 1)], [1, 7, 4, 5, 6], 5),
        ([(7, 1)] * 99, None, 18),
    ],
    ids=["likelier", "less likely", "says less", "left open", "no words", "rejoins behind", "rejoins ahead", "loops"],
)
def test_a_rival_wins_by_being_likelier_over_the_same_sound(draws, words, drawn):
    assert revise(UNSURE, draws) == ([OPEN, *(words or range(1, 7)), CLOSE, END], [drawn])


def test_rivals_go_backwards_and_each_meets_the_last_winner():
    """The 3 gets none, as nothing could beat it, and nor does the 4, whose segment is open."""
    greedy = [(OPEN, 1), (1, 0.5), (2, 0.5), (3, 0.6), (CLOSE, 1), (CLOSE, 1), (4, 0.1), (END, 1)]
    second, first = [(5, 0.9), (6, 1), (7, 1), (CLOSE, 1)], [(8, 0.4), (CLOSE, 1)]
    assert revise(greedy, second, first) == ([OPEN, 1, 5, 6, 7, CLOSE, CLOSE, 4, END], [4, 1])


@pytest.fixture(scope="module")
def noisy(whisper_tiny):
    speech = read_recording(AUSTEN, 16_000, 30)
    speech = speech + np.random.default_rng(0).normal(0, 0.3 * speech.std(), len(speech)).astype(np.float32)
    return whisper_tiny.request((speech, 16_000), "en", reference_text=AUSTEN_WORDS, seed=0)


@pytest.fixture(scope="module")
def oracle(whisper_tiny, noisy):
    """The log-probabilities of what may come after some tokens."""
    vocabulary, folder = whisper_tiny.vocabulary, whisper_tiny.source.fetch(["model.safetensors"])
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    extract, opening = transformers.WhisperFeatureExtractor(), vocabulary.opening("en", ())
    features = extract(noisy.sound[0].samples, sampling_rate=16_000, return_tensors="pt").input_features
    settings = SimpleNamespace(no_timestamps_token_id=vocabulary.first_timestamp - 1, eos_token_id=vocabulary.end)
    rules, heard = transformers.WhisperTimeStampLogitsProcessor(settings, 0), model.model.encoder(features)

    def scores(tokens):
        logits = model(encoder_outputs=heard, decoder_input_ids=torch.tensor([opening + tokens])).logits[:, -1]
        logits[:, [*vocabulary.suppressed, *range(vocabulary.end + 1, vocabulary.first_timestamp)]] = -torch.inf
        return rules(torch.tensor([tokens]), logits)[0].log_softmax(0)

    return scores


@pytest.mark.parametrize("path", ["single", "batched"])
def test_rivals_have_transformers_probabilities_and_mend_a_word(whisper_tiny, noisy, oracle, device, path, monkeypatch):
    rivals, search = [], hearing.revised
    monkeypatch.setattr(
        hearing, "revised", lambda *given: search(*given[:2], lambda rival: (rivals.append(rival), given[2](rival)))
    )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    options = Options(fusion=True, steady_graph=device.type == "cuda")
    receipt = run(runner_for(whisper_tiny, device, "float32"), replace(noisy, path=path), options).receipt
    assert rivals
    for rival in rivals:
        before = rival.original.tokens[: rival.place]
        assert rival.tokens[0] != rival.barred
        for count, (token, logprob) in enumerate(zip(rival.tokens[:2], rival.logprobs, strict=False)):
            if token < rival.end:
                expected = oracle(before + rival.tokens[:count])[token].item()
                assert logprob == pytest.approx(expected, abs=1e-3)
    assert (receipt.details["windows"], receipt.details["retries"]) == (1, 0)
    assert receipt.steps == len(rivals[0].original.tokens) + sum(len(rival.tokens) for rival in rivals)
    assert whisper_tiny.vocabulary.decode(rivals[0].original.tokens[1:-2]).endswith(" the spows.")
    assert receipt.details["text"].endswith(" disposed.")


def test_rivals_are_the_same_in_any_company_and_a_cut_among_them_keeps_the_words(tiny_runner, noisy):
    engine, options, whole = tiny_runner.engine, Options(), replace(noisy, path="batched")

    def heard(*company):
        sessions = [engine.open(request, options) for request in company]
        told = [pair for step in engine.drive(sessions, options) for pair in step if not isinstance(pair[1], Step)]
        for session in sessions:
            engine.close(session)
        return [[event for owner, event in told if owner is session] for session in sessions]

    cut, together = heard(replace(whole, max_steps=30), whole)
    assert [together] == heard(whole)
    assert cut[-1].details["text"].startswith("Unless to be rather cold-hearted and rather selfish is to be all")
