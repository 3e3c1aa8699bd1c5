"""The scripts in `examples/`, run as a user runs them; and Whisper's graphed step, on small random models."""

import os
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import WhisperConfig, WhisperForConditionalGeneration

import optim
from tests.helpers import CPU, ROOT, randomised, relative_error
from tests.hub import downloaded

PROMPT = [1, 5, 6]


def run_example(name, *args):
    """Its first lines, and its `Label: value` lines."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, ROOT / "examples" / name, *args]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = dict(re.findall(r"^([\w ]+): (.*)$", done.stdout, re.MULTILINE))
    assert "95% interval" in said["Optimised against original"]
    return done.stdout, said


def words(text):
    return " ".join(re.findall("[a-z]+", text.lower().replace("mr.", "mister")))


@pytest.mark.slow
@pytest.mark.early
def test_trained_whisper_transcribes_the_clip():
    pytest.importorskip("av")
    output, said = run_example("whisper_stream.py", "--pairs", "2", "--model", downloaded("openai/whisper-tiny"))
    spoken = re.search(r"^    (.+)$", (ROOT / "examples/austen.txt").read_text(), re.MULTILINE)[1]
    assert spoken in words(output)
    assert re.fullmatch(r"\{'aoti': 4, 'fp8': \d+\}", said["Ran"])
    assert said["Same tokens as the original"] == "True"


@pytest.mark.slow
def test_a_diffusers_transformer_runs_its_repeated_blocks_compiled():
    pytest.importorskip("diffusers")
    _, said = run_example("diffusers_blocks.py")
    assert said["Ran"] == "{'aoti': 4}"
    assert float(said["Relative error"]) < 1e-5


@pytest.mark.slow
def test_a_trained_llama_answers_the_same_once_fused():
    model = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    output, said = run_example("fuse_text_model.py", "--pairs", "2", "--model", model)
    assert "Paris" in output
    assert re.fullmatch(r"\{'fusion': \d+\}", said["Ran"])
    assert said["Same text as the original"] == "True"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/whisper_stream.py")))


def random_whisper(device=CPU, dtype=torch.float32):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    config = WhisperConfig(
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "decoder_start")},
        eos_token_id=98,
        vocab_size=99,
        d_model=64,
        max_source_positions=48,
        max_target_positions=16,
    )
    return randomised(WhisperForConditionalGeneration(config)).to(device, dtype)


def check_two_clips(transcriber, oracle, tolerance):
    """Each step's logits against one uncached pass of `oracle`. The second clip must see nothing of the first."""
    step, logits, steps = transcriber.next_step, [], 0
    transcriber.next_step = lambda token: logits.append(step(token)) or logits[-1]
    for features in torch.randn(2, 1, 80, 96) * 3:
        logits.clear()
        tokens = torch.tensor([PROMPT + list(transcriber.tokens(features, PROMPT))], device=oracle.device)
        expected = oracle(features.to(oracle.device, oracle.dtype), decoder_input_ids=tokens, use_cache=False).logits
        assert relative_error(torch.cat(logits, dim=1), expected[:, 1:]) < tolerance
        steps += len(logits)
    assert steps > 10
    return steps


def test_the_whisper_step_can_be_replayed_without_its_python(example):
    """A trace stands in for a CUDA graph: it too freezes host values and holds the tensors that it saw."""
    model = random_whisper()
    transcriber = example.Transcriber(model, graphed=False)
    next(transcriber.tokens(torch.randn(1, 80, 96), PROMPT))
    traced = make_fx(lambda token: transcriber.step(token))(torch.tensor([[7]]))
    assert not re.search("lift_fresh|_local_scalar_dense|nonzero", traced.code)  # none can be captured
    transcriber.next_step = traced
    check_two_clips(transcriber, model, 1e-4)


@pytest.mark.gpu
def test_whisper_runs_compiled_quantised_and_graphed(example):
    model = random_whisper("cuda", torch.bfloat16)
    fast = example.optimise(model)
    oracle = optim.fp8(model, lambda name, linear: name in optim.fp8_report(fast).converted)
    with optim.Tally().active() as tally:
        steps = check_two_clips(example.Transcriber(fast, graphed=True), oracle, 0.05)
    assert tally.skipped.keys() <= {"package"}
    assert (tally.counts["aoti"], tally.counts["steady_graph"]) == (2 * 2, steps - 1)
    assert tally.counts["fp8"] > 16 * steps
