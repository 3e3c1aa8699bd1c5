"""Trained Whisper, SmolLM2 and Smart Turn."""

import os
import subprocess
import sys
import wave

import numpy as np
import pytest

import zerostream
from tests.calls import spoken, trained_whisper, turn
from tests.frontends.http.environment import clients_python, smart_turn_folder
from tests.helpers import ROOT
from tests.hub import downloaded
from tests.oracle.cases import FIXTURES
from tests.pipelines.conversation.conftest import of, until
from zerostream.pipelines.conversation import messages as m
from zerostream.workloads.transcription import smart_turn

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = f"transcription=openai/whisper-tiny,text={CHAT},speech=seeded-tiny"
PIPECAT = """
import sys, types, numpy as np, onnxruntime
class Exact(onnxruntime.SessionOptions):  # Pipecat's defaults overflow on an x86 without VNNI
    def __init__(self):
        super().__init__()
        self.add_session_config_entry("session.x64quantprecision", "1")
onnxruntime.SessionOptions = Exact
sys.modules["pipecat_resampler"] = types.SimpleNamespace(Resampler=None, StreamResampler=None)
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
analyser = LocalSmartTurnAnalyzerV3()
print(*(analyser._predict_endpoint(each)["probability"] for each in np.load(sys.argv[1]).values()))
"""


@pytest.mark.slow
def test_a_name_that_is_spoken_in_the_first_turn_is_in_the_answer_to_the_third():
    trained_whisper()
    models = MODELS.replace(CHAT, downloaded("HuggingFaceTB/SmolLM2-360M-Instruct"))  # the smallest forgets
    settings = {"turn_detection": "server_vad", "temperature": 0, "max_tokens": 24, "max_frames": 2}
    with zerostream.load("conversation", models).call(**settings) as call:
        for name in ("name", "weather", "recall"):
            call.hear(spoken(1, name, 1))
            events = until(call, m.AnswerDone)
    assert of(events, m.Transcribed)[0].text == "What is my name?"
    assert "Margaret" in events[-1].items[0].text
    assert events[-1].receipt.receipts["text"].details["cached_tokens"] > 0


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    example = ROOT / "examples" / "conversation.py"
    trained_whisper(), downloaded(CHAT)
    command, settings = (
        [sys.executable, example, FIXTURES / "turns" / "name.opus", MODELS],
        {"PYTHONPATH": str(ROOT)},
    )
    done = subprocess.run(command, cwd=tmp_path, env={**os.environ, **settings}, capture_output=True, text=True)
    assert (done.returncode, "my name is Margaret." in done.stdout) == (0, True), done.stdout + done.stderr
    with wave.open(str(tmp_path / "answer.wav")) as answer:
        assert answer.getnframes() > 0
    assert len(example.read_text().splitlines()) <= 20


@pytest.mark.slow
def test_smart_turn_agrees_with_pipecats_own_and_hears_an_unfinished_turn(tmp_path):
    whole, long = turn("weather", 16_000), np.tile(turn("austen", 16_000), 2)
    turns = [np.pad(each, (4800, 1600)) for each in (whole, whole[: len(whole) // 2], long, turn("yes", 16_000))]
    np.savez(tmp_path / "turns.npz", *turns)
    theirs = subprocess.run([clients_python(), "-c", PIPECAT, tmp_path / "turns.npz"], capture_output=True, text=True)
    assert theirs.returncode == 0, theirs.stderr
    ours = [smart_turn.finished(smart_turn_folder() / smart_turn.FILE, each) for each in turns]
    assert ours == pytest.approx([float(each) for each in theirs.stdout.split()], abs=0.02)
    assert ours[0] > 0.5 > ours[1]


@pytest.mark.slow
def test_smart_turn_decides_on_this_cpu_as_its_graph_does_in_floats(monkeypatch):
    import onnxruntime

    weights, wholes = smart_turn_folder() / smart_turn.FILE, [turn(n, 16_000) for n in ("name", "weather", "recall")]
    turns = [np.pad(each[:length], (4800, 1600)) for each in wholes for length in (None, len(each) // 2)]
    ours = [smart_turn.finished(weights, each) > 0.5 for each in turns]
    unfused = onnxruntime.SessionOptions()
    unfused.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    loaded = onnxruntime.InferenceSession(weights, unfused), smart_turn._load(weights)[1]
    monkeypatch.setattr(smart_turn, "_load", lambda _: loaded)
    assert ours == [smart_turn.finished(weights, each) > 0.5 for each in turns] == [True, False] * 3
