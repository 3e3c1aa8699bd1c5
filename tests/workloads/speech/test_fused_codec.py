"""The fused codec against the plain one, which `test_official` holds to the official package."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from optim import Options, hardware
from tests.helpers import fixed, run, runner_for, snr_db
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.codec.fused import FusedCodec, FusedState
from zerostream.workloads.speech.codec.model import CodecState


@pytest.fixture(scope="module")
def speech(device):
    return Speech("seeded" if device.type == "cuda" else "seeded-tiny")


def test_it_is_as_close_to_float32_as_the_plain_codec_is(speech, device):
    """On a GPU both round their products to TF32."""
    codes, exact, plain = torch.randint(2048, (23, 16)), speech.networks.codec, speech.networks.shared.on(device)[0]
    expected, fused = exact.decode(codes, CodecState(exact)).numpy(), FusedCodec(plain)
    plain_db, fused_db = (
        snr_db(torch.cat([codec.decode(part.to(device), state) for part in codes.split([1, 2, 16, 4])]).cpu(), expected)
        for codec, state in ((plain, CodecState(plain)), (fused, FusedState(fused)))
    )
    print(f"plain {plain_db:.1f} dB, fused {fused_db:.1f} dB")
    assert fused_db > max(50, min(100, plain_db - 3))


def test_a_stream_beside_the_next_frames_is_the_same_even_after_a_cancelled_one(speech, device, tuned):
    runner, request = runner_for(speech, device), fixed(speech.request("Hello there.", seed=1), 40)
    in_turn = run(runner, request, replace(tuned, predictor_graph=False))
    assert runner.engine.vocoder.overlaps(tuned) == (device.type == "cuda")
    with closing(runner.run(replace(request, seed=2), tuned)) as cancelled:
        for _ in range(10):  # eight frames and two chunks, with the third on its way
            next(cancelled)
    for _ in range(2):
        np.testing.assert_array_equal(run(runner, request, tuned).audio, in_turn.audio)


def test_a_gpu_without_tf32_keeps_the_plain_codec_and_says_so(monkeypatch):
    speech = Speech("seeded-tiny")
    runner, request, decoded = runner_for(speech), fixed(speech.request("Hello.", seed=1), 2), []
    decode = FusedCodec.decode
    monkeypatch.setattr(FusedCodec, "decode", lambda *given: decoded.append(1) or decode(*given))
    assert len(run(runner, request, Options(fusion=True)).chunks) == len(decoded) == 2
    monkeypatch.setattr(hardware, "tf32_obstacle", lambda device: "too old")
    receipt = run(runner, request, Options(fusion=True)).receipt
    assert (receipt.engaged, len(decoded)) == (["fusion"], 2)
    assert "Ran without the fused codec: too old." in receipt.notes
