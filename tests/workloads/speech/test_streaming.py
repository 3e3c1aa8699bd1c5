"""What goes wrong in streaming speech engines."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.helpers import NONE, fixed, run, runner_for, snr_db
from zerostream.core.errors import RunError
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.codec.model import CodecState
from zerostream.workloads.speech.frames import Frame
from zerostream.workloads.speech.request import RAMP

SPEECH = Speech("seeded-tiny")
HELLO = SPEECH.request("Hello there.", seed=3)


@pytest.fixture
def runner(device):
    return runner_for(SPEECH, device)


@pytest.mark.parametrize("sizes", [(1,), (3,), (8,), RAMP])
def test_chunked_audio_equals_a_one_shot_decode(runner, tuned, sizes, monkeypatch):
    codes, codec = torch.randint(2048, (110, 16)), SPEECH.networks.codec
    frames = (Frame(row, row, row) for row in codes.to(runner.placement.device))
    monkeypatch.setattr(runner.engine.loop, "frames", lambda *_, **__: frames)
    result = run(runner, replace(fixed(HELLO, 110), chunk_frames=sizes), tuned)
    assert [len(chunk.samples) for chunk in result.chunks] == [1920 * chunk.steps for chunk in result.chunks]
    assert [chunk.steps for chunk in result.chunks[: len(sizes)]] == list(sizes)
    # A GPU's convolutions round to TF32.
    assert snr_db(result.audio, codec.decode(codes, CodecState(codec)).numpy()) > (
        40 if runner.placement.device.type == "cuda" else 80
    )


@pytest.mark.parametrize("length", [5, 16, 107])
def test_a_primed_codec_goes_on_as_if_it_had_sounded_the_reference(runner, tuned, length):
    codes, codec, vocoder = torch.randint(2048, (length + 2, 16)), SPEECH.networks.codec, runner.engine.vocoder
    there = codes.to(runner.placement.device)
    for _ in range(2):  # the second time replays
        vocoder.reset()
        vocoder.prime(there[:length], tuned)
        sequel = vocoder.begin(list(there[length:]), 2, tuned)().samples
        assert snr_db(sequel, codec.decode(codes, CodecState(codec))[-2 * 1920 :].numpy()) > (
            40 if there.is_cuda else 80
        )


def test_one_seed_gives_the_same_codes_cold_and_warm_at_any_chunk_size(runner, tuned):
    request = fixed(HELLO, 10)
    cold = run(runner, request, tuned)
    other = run(runner, fixed(SPEECH.request("Something else entirely.", "ryan", seed=4), 12), tuned)
    assert cold.codes.shape == (10, 16)
    assert not np.array_equal(cold.codes, other.codes[:10])
    np.testing.assert_array_equal(run(runner, request, tuned).audio, cold.audio)
    for size in (1, 3):
        np.testing.assert_array_equal(run(runner, replace(request, chunk_frames=(size,)), tuned).codes, cold.codes)


def test_a_new_temperature_reaches_the_predictor_after_capture(runner, tuned):
    def second_frame(temperature):
        request = fixed(SPEECH.request("Hello there.", seed=3, temperature=temperature), 3)
        frame = list(runner.engine.frames(request, tuned))[1]
        return (frame.codes[1:] == frame.rest_logits.argmax(-1)).sum().item()

    assert second_frame(0.9) < 8
    assert second_frame(0) == 15
    assert second_frame(0.9) < 8


def test_a_model_that_never_ends_stops_at_the_cap_and_says_so(runner, tuned):
    runner.engine.loop.audio_or_end = runner.engine.loop.audio_only
    receipt = run(runner, SPEECH.request("Hi", seed=0), tuned).receipt
    assert (receipt.stop_reason, receipt.steps) == ("runaway_cap", 45)
    assert any("No end token" in note for note in receipt.notes)
    assert run(runner, SPEECH.request("Hi", max_frames=2), tuned).receipt.stop_reason == "max_frames"


@pytest.mark.parametrize("overlapped", [False, True])
def test_an_end_token_at_any_offset_in_a_chunk_loses_no_frame_and_adds_none(runner, tuned, overlapped):
    engine, request = runner.engine, replace(HELLO, chunk_frames=(4,))
    whole = run(runner, fixed(request, 11), tuned)
    engine.vocoder.overlaps = lambda options: overlapped
    usual, frames = engine.loop.audio_or_end, engine.frames
    only_end = torch.full_like(usual, -torch.inf).index_fill_(0, torch.tensor([2150], device=usual.device), 0)
    for length in range(4, 11):

        def ending(*args, length=length):
            engine.loop.audio_or_end = engine.loop.audio_only
            for made, frame in enumerate(frames(*args), 1):
                if made == length:
                    engine.loop.audio_or_end = only_end
                yield frame

        engine.frames = ending
        result = run(runner, request, tuned)
        assert (result.receipt.stop_reason, result.receipt.steps) == ("end_token", length)
        np.testing.assert_array_equal(result.codes, whole.codes[:length])
        np.testing.assert_allclose(result.audio, whole.audio[: 1920 * length], atol=1e-6)


def test_the_end_token_waits_for_two_frames(runner):
    runner.engine.loop.audio_or_end[2150] = 1e4
    receipt = run(runner, HELLO).receipt
    assert (receipt.stop_reason, receipt.steps) == ("end_token", 2)


@pytest.mark.parametrize(
    ("part", "message"), [("codec", "audio is not finite"), ("talker", "logits"), ("predictor", "logits")]
)
def test_values_that_are_not_finite_are_an_error_and_poison_no_later_request(device, tuned, part, message):
    runner = runner_for(Speech("seeded-tiny"), device)
    engine, request = runner.engine, fixed(HELLO, 4)
    before = run(runner, request, tuned)
    # Norms, as every variant shares these with the original.
    layer = (
        engine.vocoder.codec.upsample[0][1].norm if part == "codec" else getattr(engine.model, part).layers[0].mlp_norm
    )
    saved = layer.weight.clone()
    layer.weight.fill_(torch.nan)
    with pytest.raises(RunError, match=message):
        run(runner, request, tuned)
    layer.weight.copy_(saved)
    np.testing.assert_array_equal(run(runner, request, tuned).audio, before.audio)


def test_teacher_forcing_goes_through_the_same_steps(runner, tuned):
    engine = runner.engine
    reference = engine.trace(fixed(HELLO, 4), NONE)
    forced = engine.trace(replace(fixed(HELLO, 4), seed=99), tuned, reference)
    assert torch.equal(forced.choices, reference.choices)
    assert engine.fidelity(reference, forced).acceptable
