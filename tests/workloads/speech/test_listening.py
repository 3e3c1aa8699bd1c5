"""Transcripts, word error rates and the self-test, with trained Whisper weights on real speech."""

import numpy as np
import pytest

from optim import Options
from tests.helpers import run, runner_for
from tests.oracle.cases import CASES, FIXTURES
from tests.workloads.speech.recordings import AUSTEN, AUSTEN_WORDS
from zerostream.frontends.cli import check, main
from zerostream.media.text import tidy
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.cloning.clip import read_clip
from zerostream.workloads.speech.transcription import transcribe, word_error_rate


def test_the_command_prints_the_words_of_a_recording(whisper, capsys):
    assert main(["transcribe", str(AUSTEN)]) == 0
    heard = capsys.readouterr().out
    assert "rather selfish" in heard
    assert word_error_rate(AUSTEN_WORDS, heard) < 0.25


def test_speech_past_whispers_window_is_heard(whisper):
    samples = read_clip(AUSTEN)
    heard = transcribe(np.concatenate([samples, np.zeros(27 * 24_000, np.float32), samples]), "english")
    assert heard.count("rather selfish") == 2


@pytest.mark.parametrize(
    ("said", "heard", "rate"),
    [
        ("Mr. Jones can’t see two colours.", "mister jones can't see 2 colors", 0),
        ("One red fish, one blue fish.", "one fish one new fish too", 3 / 6),
        ("Red (and blue) fish", "red fish", 2 / 4),
        ("Ça va très bien !", "ça va bien", 1 / 4),
        ("今天天气好。", "今天, 天汽好", 1 / 5),
        ("Hello", "", 1),
        ("?!", "Hello", None),
    ],
)
def test_word_errors_are_counted_without_case_or_punctuation(whisper, said, heard, rate):
    assert word_error_rate(tidy(said), heard) == rate


def test_an_arm_is_scored_by_its_own_audio(whisper, tiny_checkpoints, device):
    speech, samples = Speech(str(tiny_checkpoints["0b6"])), read_clip(AUSTEN)
    engine, request = runner_for(speech, device).engine, speech.request(AUSTEN_WORDS, language="english")
    whole, half = (engine.score(request, [AudioChunk(1, part, None)]) for part in (samples, samples[:55_000]))
    assert whole.value < 0.25 < 0.4 < half.value
    assert "rather selfish" in whole.note


def test_the_score_is_withheld_on_random_weights_and_on_speech_that_was_cut(tiny_checkpoints):
    for model, reason in (("seeded-tiny", "random weights"), (str(tiny_checkpoints["0b6"]), "cut the speech short")):
        speech = Speech(model)
        runner, request = runner_for(speech), speech.request("Hello.", max_frames=2)
        score = runner.engine.score(request, run(runner, request).chunks)
        assert score.value is None
        assert reason in score.note


@pytest.fixture
def quick_check(monkeypatch):
    """Three frames, and no wait for a compiler."""
    monkeypatch.setattr(check, "MAX_FRAMES", 3)
    monkeypatch.setitem(check.ARMS, "all on", Options.parse("fp8,fusion,steady_graph,predictor_graph"))


@pytest.mark.parametrize("right", [True, False])
def test_each_step_of_the_check_can_pass_and_fail(whisper, quick_check, tiny_checkpoints, monkeypatch, right):
    """A tiny model stands in, with the official package's values for it, and a recording as what it says."""
    speech, stored = Speech(str(tiny_checkpoints["1b7"])), np.load(FIXTURES / "qwen3-tts-1b7.npz")
    runner, rows, wrong = runner_for(speech), stored["dialect.prefill"], int(not right)
    rms, code = np.sqrt(np.mean(rows[7] ** 2)), stored["dialect.codes"][0, 0]
    case = CASES["1b7"]["dialect"]
    known = check.Known(case["text"], case["speaker"], 64, len(rows) + wrong, rms * (1 + wrong / 10), code + wrong)
    sound = np.array_split(read_clip(AUSTEN), 2) * 2
    runner.engine.vocoder.begin = lambda codes, *_, **labels: lambda: AudioChunk(len(codes), sound.pop(0), None)
    runner.engine.loop.audio_or_end[2150] = 1e4 if right else -1e4
    if right:
        monkeypatch.setattr(check, "SENTENCE", AUSTEN_WORDS)
    findings = list(check.check(speech, runner, known))
    assert [finding.passed for finding in findings] == [True] + [right] * 7, findings


def test_the_check_fails_on_random_weights(quick_check, capsys):
    assert main(["check", "--model", "seeded-tiny"]) == 1
    assert capsys.readouterr().out.startswith("FAIL  weights: seeded-tiny has seeded weights\nskip  prefill")
