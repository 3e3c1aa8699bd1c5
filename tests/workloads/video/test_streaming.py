"""Long streams, prompt changes, failures and the switches, on the tiny model."""

import gc
import io
from dataclasses import replace

import numpy as np
import pytest
import torch

from optim import Options, Tally
from tests.helpers import ALL, NONE, relative_error, run, runner_for
from zerostream.core.errors import RunError
from zerostream.core.receipt import account
from zerostream.workloads.video import Video
from zerostream.workloads.video.config import TINY
from zerostream.workloads.video.engine import LatentBlock
from zerostream.workloads.video.window import SINK


def pictures(runner, request, options):
    with Tally().active():
        return [event.wait() for event in runner.engine.blocks(request, options) if isinstance(event, LatentBlock)]


def same(first, second):
    return [torch.equal(a, b) for a, b in zip(first, second, strict=True)]


def held_bytes(device):
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    return sum(held.untyped_storage().nbytes() for held in gc.get_objects() if type(held) is torch.Tensor)


@pytest.mark.slow
def test_400_blocks_keep_memory_level_and_set_nothing_more_up(video, runner, fast, device):
    marks, index = [], 0
    with Tally().active() as tally:
        for event in runner.engine.blocks(video.request("a river", blocks=400, seed=0), fast):
            if isinstance(event, LatentBlock):
                assert event.wait().float().std() > 1
                if (index := index + 1) in (10, 400):
                    marks.append((held_bytes(device), len(tally.paid)))
    assert marks[0] == marks[1]
    assert account(fast, tally, {}) == (fast.names, {})
    if fast.steady_graph:  # all but the first three blocks, the last clean pass, and a capture of each pass at most
        assert 397 * 5 - 3 <= tally.counts["steady_graph"] <= 397 * 5 - 1


def test_the_same_state_gives_the_same_output_at_block_10_and_block_a_million(video, runner, fast, device):
    context, latents, found = runner.engine.context, torch.randn(6, *TINY.latent_shape).to(device), []
    denoiser = context.denoiser(replace(fast, fp8=False))
    context.prompt(runner.engine.encode((3, 1)))
    for block, sink in ((10, 0), (10**6, 0), (10, 4)):
        context.window.move_to(0)
        denoiser.commit(latents[sink])
        context.window.slots[:, :, :, SINK + 1 :] = 0
        context.window.move_to(block - 2)
        denoiser.commit(latents[1])
        denoiser.commit(latents[2])
        found.append(denoiser.velocity(latents[3], 0))
    noise = 1.5e-2 if device.type == "cuda" else 1e-5
    assert relative_error(found[1], found[0]) < noise < relative_error(found[2], found[0])


def test_a_prompt_change_takes_effect_at_its_block_in_both_text_caches_and_keeps_the_sink(video, runner, fast):
    context = runner.engine.context
    plain = pictures(runner, video.request("a river", blocks=8, seed=1), fast)
    texts, sink = context.texts.clone(), context.window.slots[:, :, :, SINK].clone()
    request = video.request("a river", blocks=8, seed=1, timeline="4.3: " + "a burning desert " * 60)
    changed = pictures(runner, request, fast)
    assert same(plain, changed) == [True] * 6 + [False] * 2
    assert same(texts, context.texts) == [False, False]
    assert torch.equal(sink, context.window.slots[:, :, :, SINK])
    assert all(same(changed, pictures(runner, request, replace(fast, steady_graph=False))))


def test_a_cut_equals_a_new_stream(video, runner, fast):
    cut = pictures(runner, video.request("a river", blocks=10, seed=1, timeline="3.5 cut: a desert"), fast)
    new = pictures(runner, video.request("a desert", blocks=5, seed=1), fast)
    assert [len(block) for block in cut] == [9] + [12] * 9
    assert all(same([cut[5][3:], *cut[6:]], new))


@pytest.mark.parametrize("decoder", ["taehv", "wan"])
def test_a_second_stream_inherits_nothing(video, runner, fast, device, decoder):
    if decoder == "wan":
        pytest.importorskip("diffusers")
    request = video.request("a river", blocks=5, seed=2, decoder=decoder)
    pictures(runner, video.request("a desert", blocks=6, seed=3, decoder=decoder), fast)
    assert all(same(pictures(runner, request, fast), pictures(runner_for(video, device), request, fast)))


def test_after_a_failure_mid_stream_the_next_stream_works_and_memory_is_level(video, runner, fast, device, monkeypatch):
    pytest.importorskip("av")
    request, window = video.request("a river", blocks=7, seed=4), runner.engine.context.window
    before, held = pictures(runner, request, fast), held_bytes(device)
    advance = window.advance

    def poisoned(fused):
        advance(fused)
        if window.block == 5:
            window.slots.fill_(torch.nan)

    with monkeypatch.context() as patch:
        patch.setattr(window, "advance", poisoned)
        with pytest.raises(RunError, match="not finite"):
            run(runner, request, fast)
    assert all(same(before, pictures(runner, request, fast)))
    assert held_bytes(device) == held


def test_the_sampler_follows_the_distilled_schedule(video, monkeypatch):
    engine, seen = runner_for(video).engine, []
    monkeypatch.setattr(engine.context, "noise", lambda: torch.full(TINY.latent_shape, 2.0))
    denoiser = engine.context.denoiser(NONE)
    monkeypatch.setattr(denoiser, "velocity", lambda x, step: seen.append(x.mean().item()) or torch.ones_like(x))
    monkeypatch.setattr(denoiser, "commit", lambda x: seen.append(x.mean().item()))
    pictures(type("Runner", (), {"engine": engine}), video.request("x", blocks=2), NONE)
    expected = [2.0]
    for sigma, following in ((1, 0.9375), (0.9375, 5 / 6), (5 / 6, 0.625), (0.625, 0)):
        expected.append((1 - following) * (expected[-1] - sigma) + following * 2)
    assert seen[:5] == pytest.approx(expected)


def test_the_file_is_h264_with_every_frame_at_16_a_second(video, runner, fast):
    av = pytest.importorskip("av")
    request = video.request("a river", seconds=2, seed=5)
    result = run(runner, request, fast)
    with av.open(io.BytesIO(video.join(result.chunks))) as file:
        stream = file.streams.video[0]
        frames = list(file.decode(stream))
        assert (stream.codec_context.name, stream.frames, stream.duration * stream.time_base) == ("h264", 33, 33 / 16)
    assert [frame.time for frame in frames] == [index / 16 for index in range(33)]
    made = torch.cat(pictures(runner, request, fast)).numpy() @ [0.299, 0.587, 0.114]
    luma = np.stack([frame.to_ndarray()[:64] for frame in frames])
    assert np.corrcoef(luma.ravel(), made.ravel())[0, 1] > 0.95
    details = result.receipt.details
    assert details["frames_per_second"] == pytest.approx(details["frames"] / result.receipt.run_ms * 1e3, rel=0.01)


def check_switches(video, runner, options, limit):
    request = video.request("a river", seed=6)
    reference = runner.engine.trace(request, NONE)
    for _ in range(1 + options.steady_graph):  # the second replays
        with Tally().active() as tally:
            fidelity = runner.engine.fidelity(reference, runner.engine.trace(request, options, reference))
    assert account(options, tally, {}) == (options.names, {})
    assert fidelity.latent_error < limit
    assert fidelity.psnr is None or fidelity.psnr > 30
    assert fidelity.latent_error > 1e-3 or not options.fp8
    assert fidelity.latent_error > 1e-4 or not options.fp8_attention


@pytest.mark.parametrize("switches", ["fp8", "fusion", "fp8,fusion", "aoti", "fp8_attention", "fusion,fp8_attention"])
def test_each_switch_engages_and_stays_close_to_all_off(video, switches):
    check_switches(video, runner_for(video), Options.parse(switches), 0.05 if "fp8" in switches else 1e-5)


@pytest.mark.gpu
def test_at_full_size_all_16_combinations_engage_and_stay_close_to_all_off():
    video = Video("seeded")
    runner = runner_for(video, torch.device("cuda", 0))
    for options in Options.combinations(set(ALL.names) - set(video.inapplicable)):
        check_switches(video, runner, options, 0.1 if options.fp8 else 0.03)
    for switches in ("fp8_attention", "aoti,fp8,fusion,steady_graph,fp8_attention"):
        check_switches(video, runner, Options.parse(switches), 0.1)
