"""Our decoder and its rules for timestamps, against transformers', on random weights."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from optim import Options, Store
from tests.helpers import NONE, fixed, randomised, relative_error, run, runner_for
from zerostream.core.errors import RunError
from zerostream.weights.checkpoints import placed
from zerostream.weights.hub import Source
from zerostream.workloads.transcription import Transcription, loader
from zerostream.workloads.transcription.engine import TranscriptionEngine
from zerostream.workloads.transcription.parameters import TranscriptionParameters
from zerostream.workloads.transcription.timestamps import TimestampRules
from zerostream.workloads.transcription.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def tiny():
    return Transcription("seeded-tiny")


def noise_request(workload, seconds, **settings):
    samples = np.random.default_rng(seconds).normal(0, 0.1, seconds * 16_000).astype(np.float32)
    return workload.check(TranscriptionParameters(**{"seed": 0, **settings}), samples)


@pytest.mark.parametrize(
    ("use", "tied"), [("none", True), ("fusion", False), pytest.param("fusion,aoti", True, marks=pytest.mark.slow)]
)
def test_step_by_step_logits_equal_transformers(tiny, tmp_path, device, use, tied, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = transformers.WhisperConfig(**loader.SEEDED["seeded-tiny"], tie_word_embeddings=tied)
    oracle = randomised(transformers.WhisperForConditionalGeneration(config))
    oracle.save_pretrained(tmp_path)
    model = placed(loader.load_network(loader.read_config(tmp_path), Source(str(tmp_path)))[0], device, torch.float32)
    engine, request = TranscriptionEngine(model, tiny.vocabulary, Store(), None), noise_request(tiny, 5, prompt="Ann")
    trace = engine.trace(fixed(replace(request, language="fr"), 20), Options.parse(use))
    fed = [*tiny.vocabulary.opening("fr", request.prompt), *trace.choices[1:-1].tolist()]
    expected = oracle(torch.from_numpy(request.features)[None], decoder_input_ids=torch.tensor([fed])).logits[0, -20:]
    assert relative_error(trace.outputs.cpu(), expected) < 1e-4


def test_the_rules_for_timestamps_choose_as_transformers_do(device):
    vocabulary = replace(Vocabulary.seeded(1600), suppressed=(3, 4))
    first, rules = vocabulary.first_timestamp, TimestampRules(vocabulary, device)
    settings = {"no_timestamps_token_id": first - 1, "eos_token_id": vocabulary.end, "max_initial_timestamp_index": 50}
    oracle, none = (
        transformers.WhisperTimeStampLogitsProcessor(SimpleNamespace(**settings), 0),
        torch.zeros(1).to(device),
    )
    timestamps = 0
    for _ in range(40):
        tokens = []
        while len(tokens) < 20 and vocabulary.end not in tokens:
            logits = 3 * torch.randn(1, 1600)
            logits[0, first:] -= 4 * torch.rand(1) + torch.arange(1501) / 50  # or time would run out at once
            last = torch.tensor(tokens[-1:], device=device)
            token = rules.follow(last, logits.to(device), none) if tokens else rules.begin(logits.to(device), none)
            logits[0, [3, 4, *range(vocabulary.end + 1, first)]] = -torch.inf
            assert token.item() == oracle(torch.tensor([tokens], dtype=torch.int64), logits).argmax()
            tokens.append(token.item())
        timestamps += sum(token >= first for token in tokens)
    assert timestamps > 100


def test_sessions_that_take_turns_equal_their_solo_runs(tiny, device, tuned):
    engine = runner_for(tiny, device).engine
    requests = [fixed(noise_request(tiny, seconds, temperature=1, seed=seconds), 40) for seconds in (3, 4)]
    solo = [list(engine.stream(request, tuned)) for request in requests]
    turns = zip(*(engine.stream(request, tuned) for request in requests), strict=True)
    texts = [[getattr(event, "text", None) for event in events] for events in (*solo, *zip(*turns, strict=True))]
    assert texts[:2] == texts[2:]
    assert texts[0] != texts[1]


def test_the_seed_matters_only_with_a_temperature(tiny):
    engine = runner_for(tiny).engine

    def tokens(**settings):
        return engine.trace(fixed(noise_request(tiny, 2, **settings), 12), NONE).choices.tolist()

    assert tokens(seed=1) == tokens(seed=2)
    assert tokens(seed=1, temperature=1) == tokens(seed=1, temperature=1) != tokens(seed=2, temperature=1)


def test_weights_that_are_not_finite_are_an_error(tiny):
    runner = runner_for(tiny)
    runner.engine.model.decoder.norm.weight = torch.nn.Parameter(torch.full((32,), torch.nan))
    with pytest.raises(RunError, match="not finite"):
        run(runner, noise_request(tiny, 1))


@pytest.mark.gpu
def test_at_whisper_smalls_shapes_the_switches_engage_and_the_graph_changes_no_token():
    small, options = Transcription("seeded"), Options.parse("fp8,fusion,steady_graph")
    runner, request = runner_for(small, torch.device("cuda")), fixed(noise_request(small, 45), 500)
    graphed, eager = (run(runner, request, each).receipt for each in (options, replace(options, steady_graph=False)))
    assert graphed.engaged == options.names
    assert graphed.details["segments"] == eager.details["segments"] != []
    baseline = runner.engine.trace(fixed(request, 64), Options(steady_graph=True))
    assert runner.engine.fidelity(baseline, runner.engine.trace(fixed(request, 64), options, baseline)).kl < 0.05
