"""The batched path against the official speech package's outputs, and against transformers on trained SmolLM2."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from optim import Options
from tests.helpers import NONE, fixed, run, runner_for, snr_db
from tests.hub import downloaded
from tests.oracle.cases import CASES, FIXTURES, FRAMES, VOICE_CASES, clip
from tests.oracle.checkpoint import voice_layout, write_checkpoint
from zerostream.workloads.speech import Speech
from zerostream.workloads.text import Text
from zerostream.workloads.text.workload import DEFAULT_MODEL

PROMPT = "Explain how rainbows form."


@pytest.mark.parametrize(
    "kind", ["1b7", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("0b6", *VOICE_CASES))]
)
def test_logits_codes_and_audio_are_the_official_ones(tiny_checkpoints, tmp_path, device, tuned, kind):
    speech = Speech(str(tiny_checkpoints.get(kind) or write_checkpoint(tmp_path, voice_layout(kind))))
    stored, runner = np.load(FIXTURES / f"qwen3-tts-{kind}.npz"), runner_for(speech, device, "float32")
    options = replace(tuned, fp8=False)
    for name, given in (CASES | VOICE_CASES)[kind].items():
        case = dict(given)
        if "seconds" in case:
            case["voice"] = speech.clone(clip(case.pop("seconds")), case.pop("transcript", None))
        request = speech.request(**case, temperature=0, max_frames=FRAMES, path="batched")
        _, first, rest = (
            torch.stack(part).cpu() for part in zip(*runner.engine.trace_batched(request, options, None), strict=True)
        )
        np.testing.assert_allclose(first[:, 0, ::16], stored[f"{name}.first_logits"], atol=2e-4)
        np.testing.assert_allclose(rest[..., ::64], stored[f"{name}.rest_logits"], atol=2e-4)
        result = run(runner, request, options)
        np.testing.assert_array_equal(result.codes, stored[f"{name}.codes"])
        # On a GPU the codec's weights are rounded to TF32, as they are on the one-row path.
        assert snr_db(result.audio[::7], stored[f"{name}.audio"]) > (60 if device.type == "cuda" else 70)


@pytest.fixture(scope="module")
def text():
    return Text(downloaded(DEFAULT_MODEL))


@pytest.mark.slow
def test_greedy_text_equals_transformers(text, device, tuned):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(text.source.fetch(["*.safetensors"]), dtype=torch.float32)
    request = text.request(PROMPT, max_tokens=16, temperature=0, repetition_penalty=1.3, path="batched")
    output = model.generate(torch.tensor([request.prompt]), max_new_tokens=16, do_sample=False, repetition_penalty=1.3)
    result = run(runner_for(text, device, "float32"), request, replace(tuned, fp8=False))
    assert text.join(result.chunks) == text.chat.decode(output[0, len(request.prompt) :].tolist())


@pytest.mark.slow
def test_8_bit_weights_diverge_no_more_than_on_the_one_row_path(text, device, tuned):
    request = fixed(text.request(PROMPT, seed=0), 49)
    baseline, engine = runner_for(text, dtype="float32").engine.trace(request, NONE), runner_for(text, device).engine
    baseline = replace(baseline, choices=baseline.choices.to(device), outputs=baseline.outputs.to(device))
    for options in (replace(tuned, fp8=True), Options(int8=True, fusion=True)):
        kl = engine.fidelity(baseline, engine.trace(replace(request, path="batched"), options, baseline)).kl
        print(f"{options}: KL {kl:.2g}")
        assert 0 < kl <= 0.02
