"""Our decoder and its rules for timestamps, against transformers', on random weights."""

from dataclasses import replace
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from optim import Options, Store
from tests.helpers import CPU, NONE, fixed, randomised, relative_error, run, runner_for
from zerostream.core.errors import RunError
from zerostream.core.events import Step
from zerostream.weights.checkpoints import placed
from zerostream.weights.hub import Source
from zerostream.workloads.batch import SLOTS
from zerostream.workloads.transcription import Transcription, loader
from zerostream.workloads.transcription.engine import TranscriptionEngine
from zerostream.workloads.transcription.features import WINDOW_SAMPLES, LogMel
from zerostream.workloads.transcription.timestamps import TimestampRules
from zerostream.workloads.transcription.transcript import Transcript
from zerostream.workloads.transcription.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def tiny():
    return Transcription("seeded-tiny")


def noise(seconds):
    return np.random.default_rng(seconds).normal(0, 0.1, seconds * 16_000).astype(np.float32)


def noise_request(workload, seconds, **settings):
    return workload.request((noise(seconds), 16_000), **{"seed": 0, "vad": False, **settings})


@pytest.mark.parametrize(
    ("use", "tied", "path"),
    [
        ("none", True, "single"),
        ("fusion", False, "single"),
        ("none", False, "batched"),
        ("fusion", True, "batched"),
        pytest.param("fusion,aoti", True, "single", marks=pytest.mark.slow),
    ],
)
def test_step_by_step_logits_equal_transformers(tiny, tmp_path, device, use, tied, path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = transformers.WhisperConfig(**loader.SEEDED["seeded-tiny"], tie_word_embeddings=tied)
    oracle = randomised(transformers.WhisperForConditionalGeneration(config))
    oracle.save_pretrained(tmp_path)
    model = placed(loader.load_network(loader.read_config(tmp_path), Source(str(tmp_path)))[0], device, torch.float32)
    engine, request = TranscriptionEngine(model, tiny.vocabulary, Store(), None), noise_request(tiny, 5, prompt="Ann")
    trace = engine.trace(fixed(replace(request, language="fr", path=path), 20), Options.parse(use))
    fed = [*tiny.vocabulary.opening("fr", request.prompt), *trace.choices[1:-1].tolist()]
    features = transformers.WhisperFeatureExtractor()(noise(5), sampling_rate=16_000, return_tensors="pt")
    expected = oracle(features.input_features, decoder_input_ids=torch.tensor([fed])).logits[0, -20:]
    assert relative_error(trace.outputs.cpu(), expected) < 1e-4


def test_the_rules_for_timestamps_choose_as_transformers_do(device):
    vocabulary = replace(Vocabulary.seeded(1600), suppressed=(3, 4))
    first, rules = vocabulary.first_timestamp, TimestampRules(vocabulary, device)
    settings = {"no_timestamps_token_id": first - 1, "eos_token_id": vocabulary.end, "max_initial_timestamp_index": 50}
    oracle, timestamps = transformers.WhisperTimeStampLogitsProcessor(SimpleNamespace(**settings), 0), 0
    slot = torch.zeros(1, dtype=torch.int32, device=device)
    for _ in range(40):
        rules.begin(0, 0, 0.0)
        tokens, logits = [], 3 * torch.randn(1, 1600)
        language, _, silence = rules.choose(logits.to(device), slot)[0].tolist()
        assert language == max(vocabulary.languages.values(), key=lambda token: logits[0, token])
        assert silence == pytest.approx(logits.log_softmax(1)[0, vocabulary.no_speech].item(), abs=1e-4)
        while len(tokens) < 20 and vocabulary.end not in tokens:
            logits = 3 * torch.randn(1, 1600)
            logits[0, first:] -= 4 * torch.rand(1) + torch.arange(1501) / 50  # or time would run out at once
            token, logprob, _ = rules.choose(logits.to(device), slot)[0].tolist()
            logits[0, [3, 4, *range(vocabulary.end + 1, first)]] = -torch.inf
            scores = oracle(torch.tensor([tokens], dtype=torch.int64), logits).log_softmax(1)
            assert (token, logprob) == (scores.argmax(), pytest.approx(scores.max().item(), abs=1e-4))
            tokens.append(int(token))
        timestamps += sum(token >= first for token in tokens)
    assert timestamps > 100


def test_sessions_that_take_turns_equal_their_solo_runs(tiny, device, tuned):
    engine = runner_for(tiny, device).engine
    requests = [fixed(noise_request(tiny, seconds, temperature=1, seed=seconds), 40) for seconds in (3, 4)]
    solo = [list(engine.stream(request, tuned)) for request in requests]
    turns = zip(*zip_longest(*(engine.stream(request, tuned) for request in requests)), strict=True)
    texts = [[getattr(event, "text", None) for event in events if event] for events in (*solo, *turns)]
    assert texts[:2] == texts[2:]
    assert texts[0] != texts[1]


def test_a_result_on_the_batched_path_does_not_depend_on_its_company(tiny, device, tuned):
    engine = runner_for(tiny, device).engine
    requests = [
        fixed(
            noise_request(tiny, seconds, temperature=seconds / 10, prompt="a " * seconds, path="batched"), 9 * seconds
        )
        for seconds in range(1, 7)
    ]

    def heard(company):
        sessions = [engine.open(request, tuned) for request in company]
        told = [pair for step in engine.drive(sessions, tuned) for pair in step if not isinstance(pair[1], Step)]
        for session in sessions:
            engine.close(session)
        return [[event for owner, event in told if owner is session] for session in sessions]

    together = heard(requests)
    assert together == [heard([request])[0] for request in requests]
    assert all(events[-1].details["segments"] for events in together[2:])
    assert len(engine.batch(tuned).free) == SLOTS


@pytest.mark.parametrize("seconds", [0.1, 4, 29.99, 30, 30.01, 71.3])
def test_each_windows_features_are_those_of_transformers(tiny, seconds):
    samples = noise(72)[: round(seconds * 16_000)] * np.geomspace(1e-4, 1, round(seconds * 16_000), dtype=np.float32)
    long = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    expected = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt", **long)
    request = tiny.request((samples, 16_000), "en", vad=False)
    hearing, log_mel = Transcript(request, tiny.vocabulary, 80, None).next_hearing(), LogMel(80, CPU)
    for attempt in hearing.attempts(None):
        window, part = attempt.window, expected.input_features[0, :, attempt.seek : attempt.seek + 3000]
        padded = torch.from_numpy(np.pad(window.samples, (0, WINDOW_SAMPLES - len(window.samples))))
        found = log_mel(padded, torch.tensor(window.frames), torch.tensor(window.peak))
        assert (found - torch.nn.functional.pad(part, (0, 3000 - part.shape[1]))).abs().max() < 1e-3
    assert attempt.seek == (expected.input_features.shape[2] - 1) // 3000 * 3000


def test_the_seed_matters_only_with_a_temperature(tiny):
    engine = runner_for(tiny).engine

    def tokens(**settings):
        return engine.trace(fixed(noise_request(tiny, 2, **settings), 12), NONE).choices.tolist()

    assert tokens(seed=1) == tokens(seed=2)
    assert tokens(seed=1, temperature=1) == tokens(seed=1, temperature=1) != tokens(seed=2, temperature=1)


@pytest.mark.parametrize("path", ["single", "batched"])
def test_weights_that_are_not_finite_are_an_error(device, path):
    runner = runner_for(tiny := Transcription("seeded-tiny"), device)
    runner.engine.model.decoder.norm.weight.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        run(runner, noise_request(tiny, 1, path=path))


@pytest.mark.gpu
def test_at_whisper_smalls_shapes_the_switches_engage_and_the_graph_changes_no_token():
    small, options = Transcription("seeded"), Options.parse("fp8,fusion,steady_graph")
    runner, request = runner_for(small, torch.device("cuda")), fixed(noise_request(small, 45), 500)
    graphed, eager = (run(runner, request, each).receipt for each in (options, replace(options, steady_graph=False)))
    assert graphed.engaged == options.names
    assert graphed.details["segments"] == eager.details["segments"] != []
    baseline = runner.engine.trace(fixed(request, 64), Options(steady_graph=True))
    assert runner.engine.fidelity(baseline, runner.engine.trace(fixed(request, 64), options, baseline)).kl < 0.05
