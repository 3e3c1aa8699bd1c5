"""Against outputs of the official package, on tiny checkpoints and, if one is given, on a full-size one."""

import os
import subprocess

import numpy as np
import pytest
import torch

from tests.helpers import NONE, ROOT, run, runner_for, snr_db
from tests.oracle.cases import CASES, FIXTURES, FRAMES
from zerostream.speech import Speech
from zerostream.speech.codec import CodecState


def check(speech, case, frames, official, stride):
    runner = runner_for(speech)
    request = speech.request(**case, temperature=0, max_frames=frames)
    prefill = runner.engine.model.embed_prompt(
        torch.tensor(request.prompt.text_ids), torch.tensor(request.prompt.codec_ids)
    )
    np.testing.assert_allclose(prefill, official["prefill"], atol=1e-5)
    made = list(runner.engine.frames(request, NONE))
    np.testing.assert_allclose(torch.cat([f.first_logits for f in made])[:, ::16], official["first_logits"], atol=2e-4)
    np.testing.assert_allclose(
        torch.stack([f.rest_logits for f in made])[..., ::64], official["rest_logits"], atol=2e-4
    )
    result = run(runner, request)
    np.testing.assert_array_equal(result.codes, official["codes"])
    snr = snr_db(result.audio[::stride], official["audio"])
    print(f"{speech.model}: {snr:.1f} dB")
    assert snr > 70


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in CASES for name in CASES[size]])
def test_prefill_logits_codes_and_audio(tiny_checkpoints, size, name):
    stored = np.load(FIXTURES / f"qwen3-tts-{size}.npz")
    official = {key.removeprefix(f"{name}."): stored[key] for key in stored if key.startswith(f"{name}.")}
    check(Speech(str(tiny_checkpoints[size])), CASES[size][name], FRAMES, official, stride=7)


def test_the_codec_past_its_window(tiny_checkpoints):
    stored, codec = np.load(FIXTURES / "qwen3-tts-0b6.npz"), Speech(str(tiny_checkpoints["0b6"])).networks.codec
    codes = torch.from_numpy(stored["codec.codes"])
    assert snr_db(codec.decode(codes, CodecState(codec))[::37], stored["codec.audio"]) > 70
    codes[50, 15] += 1  # the comparison is sharp enough to see one wrong code
    assert snr_db(codec.decode(codes, CodecState(codec))[::37], stored["codec.audio"]) < 70


@pytest.mark.skipif(
    not {"QWEN_TTS_PYTHON", "QWEN_TTS_CHECKPOINT"} <= set(os.environ),
    reason="needs $QWEN_TTS_PYTHON and $QWEN_TTS_CHECKPOINT",
)
def test_a_full_size_checkpoint(tmp_path):
    folder, output = os.environ["QWEN_TTS_CHECKPOINT"], tmp_path / "official.npz"
    subprocess.run(
        [os.environ["QWEN_TTS_PYTHON"], "-m", "tests.oracle.official", "speak", folder, output], cwd=ROOT, check=True
    )
    check(Speech(folder), CASES["0b6"]["english"], 12, np.load(output), stride=1)
