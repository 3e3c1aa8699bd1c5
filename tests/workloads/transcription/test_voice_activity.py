"""Our form of Silero against its publisher's, and the passages that its verdicts make."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.workloads.speech.recordings import AUSTEN
from zerostream.media.recordings import read_recording
from zerostream.workloads.transcription.passages import WINDOW, spoken
from zerostream.workloads.transcription.voice_activity import FRAME, Endpointer, Utterance, VoiceDetector, feed_together

pytest.importorskip("av")
RATE = 16_000


@pytest.fixture(scope="module")
def speech():
    return read_recording(AUSTEN, RATE, 30)


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.01, round(seconds * RATE)).astype(np.float32)


def test_streams_in_any_pieces_and_any_company_get_the_publishers_probabilities(speech):
    official = torch.jit.load(Path(find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit")
    sounds = [np.concatenate([hiss(number / 3), speech * 0.5**number, hiss(2)])[: 200 * FRAME] for number in range(4)]
    expected = torch.cat([official(frame, RATE) for frame in torch.from_numpy(np.stack(sounds)).split(FRAME, 1)], 1)
    assert expected.min() < 0.05 < 0.95 < expected.max()
    assert np.abs(VoiceDetector().feed(sounds[0]) - expected[0].numpy()).max() < 1e-3

    cuts = np.sort(np.random.default_rng(0).integers(0, 200 * FRAME, (len(sounds), 150)))
    detectors, pieces = [VoiceDetector() for _ in sounds], map(np.split, sounds, cuts)
    found = [feed_together(detectors, arrived) for arrived in zip(*pieces, strict=True)]
    assert np.abs(np.array([np.concatenate(each) for each in zip(*found, strict=True)]) - expected.numpy()).max() < 1e-3


def test_an_utterance_outlasts_a_breath_and_a_click_is_none():
    frames = np.repeat(np.float32([0, 0.9, 0, 0.9, 0.1, 0.9, 0.4, 0.1]), [5, 1, 14, 10, 5, 10, 20, 10])
    assert Endpointer().feed(frames) == [Utterance(20 * FRAME), Utterance(20 * FRAME, 65 * FRAME)]


@pytest.mark.parametrize("block", [7_001, 16 * RATE])
def test_passages_fit_a_window_and_hold_all_the_speech_where_it_was(speech, block):
    unbroken = np.tile(speech[RATE // 3 : -RATE // 2], 15)
    sound = np.concatenate([hiss(40), speech, hiss(3), speech, hiss(0.5), unbroken, hiss(70), speech])
    passages, covered = list(spoken(np.split(sound, range(block, len(sound), block)))), np.zeros(len(sound), int)
    for passage in passages:
        assert len(passage.samples) <= WINDOW
        for start, end, shift in passage.spans:
            assert np.array_equal(passage.samples[start:end], sound[start + shift : end + shift])
            covered[start + shift : end + shift] += 1
    assert covered.max() == 1
    assert covered[np.abs(sound) > 0.1].mean() > 0.999
    assert not covered[: 40 * RATE].any()
    assert passages[-1].position == len(sound)
    assert sum(len(passage.samples) for passage in passages) < len(sound) - 105 * RATE
