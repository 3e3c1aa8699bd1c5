"""Against outputs of the official package, on tiny checkpoints and, if one is given, on a full-size one."""

import os
import subprocess

import numpy as np
import pytest
import torch

from tests.helpers import NONE, ROOT, run, runner_for, snr_db
from tests.oracle.cases import CASES, FIXTURES, FRAMES, VOICE_CASES, clip, full_size_cases
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.codec.model import CodecState


def check(speech, case, frames, stored, name, stride):
    official = {key.removeprefix(f"{name}."): stored[key] for key in stored if key.startswith(f"{name}.")}
    runner, case, cloned = runner_for(speech), dict(case), []
    if "seconds" in case:
        case["voice"] = voice = speech.clone(clip(case.pop("seconds")), case.pop("transcript", None))
        cloned = [torch.from_numpy(part) for part in (voice.embedding, voice.codes) if part is not None]
        assert voice.frames == len(official["reference"])
        if voice.frames:
            np.testing.assert_array_equal(voice.codes, official["reference"])
    request = speech.request(**case, temperature=0, max_frames=frames)
    prefill = runner.engine.rows(request.prompt, *cloned)
    np.testing.assert_allclose(prefill, official["prefill"], atol=1e-5)
    made = list(runner.engine.frames(request, NONE))
    np.testing.assert_allclose(torch.cat([f.first_logits for f in made])[:, ::16], official["first_logits"], atol=2e-4)
    np.testing.assert_allclose(
        torch.stack([f.rest_logits for f in made])[..., ::64], official["rest_logits"], atol=2e-4
    )
    result = run(runner, request)
    np.testing.assert_array_equal(result.codes, official["codes"])
    snr = snr_db(result.audio[::stride], official["audio"])
    print(f"{speech.model}, {name}: {snr:.1f} dB")
    assert snr > 70


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in CASES for name in CASES[size]])
def test_prefill_logits_codes_and_audio(tiny_checkpoints, size, name):
    stored = np.load(FIXTURES / f"qwen3-tts-{size}.npz")
    check(Speech(str(tiny_checkpoints[size])), CASES[size][name], FRAMES, stored, name, stride=7)


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in VOICE_CASES for name in VOICE_CASES[kind]])
def test_designed_and_cloned_voices(voice_checkpoints, kind, name):
    stored = np.load(FIXTURES / f"qwen3-tts-{kind}.npz")
    if "transcript" in VOICE_CASES[kind][name]:
        assert len(set(stored[f"{name}.reference"][:, 0])) > 4  # the codes depend on the clip
    check(Speech(str(voice_checkpoints[kind])), VOICE_CASES[kind][name], FRAMES, stored, name, stride=7)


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
    speech = Speech(folder)
    for name, case in full_size_cases(speech.config.mode).items():
        check(speech, case, 12, np.load(output), name, stride=1)
