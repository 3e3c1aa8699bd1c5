"""whisper-tiny's trained weights through both paths' kernels, against plain float32 on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from optim import Options
from tests.helpers import NONE, fixed, run, runner_for
from tests.workloads.speech.recordings import save
from tests.workloads.transcription.test_trained import DASHWOOD, DASHWOOD_WORDS
from zerostream.core.events import Ending
from zerostream.media.recordings import read_recording

pytestmark = pytest.mark.gpu
TUNED = Options.parse("fp8,fusion,steady_graph")


@pytest.fixture(scope="module")
def on_gpu(whisper_tiny):
    return runner_for(whisper_tiny, torch.device("cuda"))


def words_of(details):
    return [(word["text"], word["start"]) for segment in details["segments"] for word in segment["words"]]


@pytest.mark.parametrize("path", ["single", "batched"])
@pytest.mark.parametrize("options", [Options.parse("fusion,steady_graph"), TUNED], ids=str)
def test_the_words_their_times_and_the_logits_are_the_cpus(whisper_tiny, tiny_runner, on_gpu, path, options):
    request = whisper_tiny.request(DASHWOOD, word_times=True)
    expected, receipt = run(tiny_runner, request).receipt, run(on_gpu, replace(request, path=path), options).receipt
    assert (receipt.engaged, receipt.details["kernel_path"], receipt.weights) == (options.names, path, "trained")
    assert whisper_tiny.error_rate(expected.details["text"], receipt.details["text"]) == 0
    starts = ([start for _, start in words_of(each.details)] for each in (expected, receipt))
    assert np.abs(np.subtract(*starts)).max() < 0.2

    exact = tiny_runner.engine.trace(fixed(request, 24), NONE)
    exact = replace(exact, choices=exact.choices.cuda(), outputs=exact.outputs.cuda())
    found = on_gpu.engine.trace(replace(fixed(request, 24), path=path), options, exact)
    assert on_gpu.engine.fidelity(exact, found).kl < 0.02


def test_a_long_file_is_heard_side_by_side_and_the_same_in_any_company(whisper_tiny, on_gpu, tmp_path):
    speech, said = read_recording(DASHWOOD, 24_000, 30), " ".join([DASHWOOD_WORDS] * 12)
    file = save(tmp_path / "long.flac", np.tile(np.pad(speech, (0, 50 * 24_000)), 12), "flac", 16_000)
    request = whisper_tiny.request(file, reference_text=said, word_times=True, seed=0)
    alone = run(on_gpu, request, TUNED).receipt.details
    assert (alone["kernel_path"], alone["word_error_rate"] < 0.1) == ("batched", True)
    assert all(start % (50 + len(speech) / 24_000) < len(speech) / 24_000 for _, start in words_of(alone))

    others = [whisper_tiny.request(DASHWOOD, temperature=1, seed=seed, path="batched") for seed in range(40)]
    sessions = [on_gpu.engine.open(each, TUNED) for each in (request, *others)]
    endings = {owner: event for step in on_gpu.engine.drive(sessions, TUNED) for owner, event in step}
    for session in sessions:
        on_gpu.engine.close(session)
    assert all(isinstance(event, Ending) for event in endings.values())
    assert endings[sessions[0]].details["segments"] == alone["segments"]
