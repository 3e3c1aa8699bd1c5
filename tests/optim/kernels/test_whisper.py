"""Whisper's kernels against their torch references, and built for cards that are not here."""

from dataclasses import replace

import pytest
import torch

from optim.kernels.whisper import reference
from optim.layers.sampling import INVALID
from tests.helpers import relative_error
from tests.optim.kernels.harness import INTERPRETED, PLACES, TOLERANCE, build, interpreted
from zerostream.workloads.transcription.timestamps import TimestampRules
from zerostream.workloads.transcription.vocabulary import Vocabulary

pytest.importorskip("triton")
from optim.kernels.whisper import gpu


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_in_the_interpreter():
    assert "4 passed" in interpreted(__file__)


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_attention_to_the_audio(place):
    device, dtype = place
    shape = (2, 2, 3, 1500, 64) if device == "cuda" else (2, 2, 2, 70, 24)
    audios, query = torch.randn(2, *shape).to(dtype), torch.randn(3, 2, shape[2] * shape[4])

    def attend(run, audios, query):
        addresses = torch.tensor([audios[1].data_ptr(), 0, audios[0].data_ptr()], device=query.device)
        return run.attend_audio(query, addresses, audios[0], 1)[::2].cpu()

    expected = attend(reference, audios, query)
    assert relative_error(attend(gpu, audios.to(device), query.to(device)), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_choosing_greedily_warmly_by_force_and_from_nonsense(place):
    device, dtype = place
    size = 51_866 if device == "cuda" else 6000
    vocabulary = replace(Vocabulary.seeded(size), suppressed=(3, 4))
    first, slots, chosen = vocabulary.first_timestamp, torch.tensor([3, 0, 2, 1], dtype=torch.int32), set()
    ours, theirs = (TimestampRules(vocabulary, torch.device(where), 4) for where in (device, "cpu"))
    for rules in (ours, theirs):
        for slot, temperature in enumerate((0, 0.6, 1, 0)):
            rules.begin(slot, 2**55 + slot, temperature)
        rules.force(3, torch.tensor(first + 7))
    for step in range(60 if device == "cuda" else 7):
        logits = 3 * torch.randn(4, size)
        logits[:, first:] += 6 * torch.randn(4, 1) - torch.arange(1501) / 50
        logits = logits.to(dtype)
        expected = theirs.choose(logits, slots)
        found = gpu.choose(logits.to(device), ours.states, slots.to(device), ours.allowed, first, vocabulary.no_speech)
        free = slice(int(step > 1), None)  # what is forced against the rules has no probability
        torch.testing.assert_close(found.cpu()[free], expected[free], atol=1e-3, rtol=0)
        assert torch.equal(ours.states.cpu(), theirs.states)
        chosen |= set((expected[1:, 0] >= first).tolist())
    assert chosen == {False, True}
    nonsense = torch.full((4, size), torch.nan, dtype=dtype, device=device)
    found = gpu.choose(nonsense, ours.states, slots.to(device), ours.allowed, first, vocabulary.no_speech)
    assert found[:, 0].tolist() == [INVALID] * 4


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("architecture", [90, 120])
def test_at_turbos_shapes_they_compile_and_write_nothing_before_their_wait(architecture, monkeypatch):
    built = []

    def launch(kernel, grid, *arguments, **constants):
        built.append(build(kernel, arguments, {**constants, "CHAINED": True}, architecture))

    monkeypatch.setattr(gpu, "launch", launch)
    rules, like = TimestampRules(Vocabulary.seeded(51_866), torch.device("cpu")), torch.empty(1, 2, 20, 1500, 64)
    gpu.attend_audio(torch.empty(1, 2, 1280), rules.states[0], like.bfloat16(), 0)
    gpu.choose(torch.empty(1, 51_866).bfloat16(), rules.states, rules.states[0].int(), rules.allowed, 50_365, 50_363)
    assert len(built) == 2
    for compiled in built:
        assert "st.global" not in compiled.asm["ptx"].split("griddepcontrol.wait")[0]
        assert compiled.metadata.shared <= 99 * 1024
