"""Live prompts, sizes, little memory, and a checkpoint's settings."""

import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from optim import Options, Tally
from optim.quantisation.w8a8 import W8A8Linear
from tests.helpers import NONE, Result, published, run, runner_for
from tests.workloads.video.test_streaming import pictures, same
from zerostream.core.errors import CheckpointError, RequestError
from zerostream.core.events import Delivery
from zerostream.serving.remote import RemoteService
from zerostream.serving.service import Service
from zerostream.workloads.video import Video, engine, memory
from zerostream.workloads.video.config import FULL, TINY
from zerostream.workloads.video.timeline import Timeline

av = pytest.importorskip("av")


def frames(chunks):
    with av.open(io.BytesIO(b"".join(chunk.fragment for chunk in chunks))) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


@pytest.mark.parametrize("across_a_call", [False, True])
def test_a_steered_run_equals_the_run_of_its_receipts_timeline(video, across_a_call):
    service = local = Service({"video": video})
    if across_a_call:
        service = RemoteService(local.workloads, lambda job: local.run(pickle.loads(pickle.dumps(job)), pulse=0.05))
    given, events = {"prompt": "a river", "blocks": 6, "seed": 1}, []
    handle = service.submit("video", {**given, "live": True}, "none")
    for event in handle:
        events.append(event)
        if isinstance(event, Delivery) and event.steps in (1, 3):
            with pytest.raises(RequestError, match="is empty"):
                handle.send(" ")
            handle.send("a desert:\nat night" if event.steps == 1 else {"prompt": "the sea", "cut": True})
    steered = Result.of(events)
    timeline = steered.receipt.details["timeline"]
    assert [line.partition(":")[2] for line in timeline.splitlines()] == [" a desert: at night", " the sea"]
    cues = video.request(**given, timeline=timeline).cues[1:]
    assert [cue.cut for cue in cues] == [False, True]
    assert all(0 <= cue.block - seen <= 1 for cue, seen in zip(cues, (1, 3), strict=True))
    again, plain = (Result.of(local.submit("video", {**given, "timeline": each}, "none")) for each in (timeline, ""))
    np.testing.assert_array_equal(frames(steered.chunks), frames(again.chunks))
    assert not np.array_equal(frames(steered.chunks), frames(plain.chunks))
    # It kept to playback: the last block was not begun before the one ahead of it began to play.
    assert steered.receipt.run_ms + steered.receipt.paused_ms + steered.receipt.setup_ms > (9 + 3 * 12) / 16 * 1e3


def test_a_steer_is_confirmed_by_its_block_or_named_in_the_receipt(video):
    handle = Service({"video": video}).submit("video", {"prompt": "a river", "blocks": 3, "live": True}, "none")
    handle.send("fog")
    handle.send("rain")
    result = Result.of(handle)
    assert [chunk.steered.prompt for chunk in result.chunks if chunk.steered] == ["rain"]
    assert "“fog” was replaced" in result.receipt.notes[-1]

    timeline = Timeline(video.request("a river").cues)
    timeline.begin(2)
    timeline.steer(video.message(video.request("a river", live=True), "snow"))
    assert (timeline.written(3), timeline.unused(4)) == ("", [])
    assert "“snow” came too late" in timeline.unused(3)[0]


def test_a_timeline_that_was_copied_from_a_receipts_json_is_the_same_timeline(video):
    timeline = '1.3125: a "red" boat, C:\\new\n2.8125 cut: un café'
    copied = json.dumps(timeline)
    for pasted in (copied, f"{copied},", copied[1:-1], json.dumps(timeline, ensure_ascii=False)[1:-1]):
        assert video.request("a", timeline=pasted).cues == video.request("a", timeline=timeline).cues
    assert video.request("a", timeline="2: a sign, C:\\new").cues[1].prompt == "a sign, C:\\new"


def test_a_video_that_stops_after_any_block_has_all_its_frames(video, runner):
    chunks = run(runner, video.request("a river", blocks=3)).chunks
    for count in (1, 2, 3):
        with av.open(io.BytesIO(video.join(chunks[:count]))) as file:
            assert [frame.time for frame in file.decode(video=0)] == [index / 16 for index in range(12 * count - 3)]


def test_only_a_live_video_is_steered(video):
    with Service({"video": video}).submit("video", {"prompt": "a river"}, "none") as handle:  # noqa: SIM117
        with pytest.raises(RequestError, match="live=True"):
            handle.send("a desert")


@pytest.mark.parametrize("line", ["4: cut: A lighthouse.", "4: CUT to: A", "4: [cut] A", "4: cut - A", "4：cut：A"])
def test_a_cut_after_the_colon_is_refused_with_the_right_form(video, line):
    with pytest.raises(RequestError, match="write '4 cut: PROMPT'"):
        video.request("a river", timeline=line)
    assert not video.request("a river", timeline="4: cut flowers in a vase").cues[1].cut


@pytest.mark.parametrize(("size", "shape"), [("80x112", (112, 80)), (" 144 × 64 ", (64, 144))])
def test_a_size_is_the_size_of_the_file(video, runner, fast, size, shape, tmp_path):
    result = run(runner, video.request("a river", blocks=5, size=size), fast)
    assert (result.receipt.engaged, frames(result.chunks).shape) == (fast.names, (57, *shape, 3))
    video.save(iter(result.chunks), tmp_path / "video")
    with av.open(tmp_path / "video") as file:
        assert (file.streams.video[0].frames, file.streams.video[0].width) == (57, shape[1])


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ("640x360", "nearest are 640x352, 640x368"),
        ("1920x1080", "nearest are 1280x720"),
        ("0x0", "64x64"),
        ("big", "WIDTH"),
    ],
)
def test_another_size_is_refused_with_the_nearest_good_ones(video, size, words):
    with pytest.raises(RequestError, match=words):
        video.request("a river", size=size)


def test_contexts_and_packages_for_sizes_are_bounded(video):
    runner = runner_for(video)
    for width in range(112, 208, 16):
        receipt = run(runner, video.request("a", blocks=1, size=f"{width}x64"), Options(aoti=True)).receipt
        assert "only 832x480" in receipt.skipped["aoti"]
    assert len(runner.engine._contexts) == engine.SLOTS


def test_with_little_memory_the_pictures_are_the_same_and_the_receipt_says_so(video, device, fast, monkeypatch):
    request, options = video.request("a river", blocks=5, seed=1, timeline="2: a desert"), replace(fast, fp8=True)
    expected = [pictures(runner_for(video, device), request, each) for each in (options, NONE)]
    monkeypatch.setattr(memory, "available_bytes", lambda device: 16e9)
    monkeypatch.setattr(engine, "FULL", TINY)
    runner = runner_for(video, device)
    assert all(same(pictures(runner, request, options), expected[0]))
    with Tally().active():
        (base,) = runner.engine.forms._bases.values()
    assert isinstance(base.original.writer.layers.after[0].up, W8A8Linear)
    assert sum(weight.numel() for weight in runner.engine._placed.peek("text").parameters()) == TINY.text_width
    assert all(same(pictures(runner, request, NONE), expected[1]))
    receipt = run(runner, replace(request, max_steps=1), options).receipt
    assert (receipt.details["memory"], "stayed on the host" in receipt.notes[-1]) == ("lean", True)


@pytest.mark.parametrize(
    "edit",
    [{"local_attn_size": 21}, {"sink_size": 0}, {"eps": 1e-5}, {"model_type": "i2v"}, {"dim": "wide"}, {"novelty": 1}],
    ids=str,
)
def test_a_setting_is_used_or_refused_by_name(edit, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_len": 256, "sink_size": 3, "_class_name": "WanModel"}))
    assert Video(str(tmp_path)).config == replace(FULL, text_tokens=256)
    (tmp_path / "config.json").write_text(json.dumps(edit))
    with pytest.raises(CheckpointError, match=next(iter(edit))):
        Video(str(tmp_path))


def test_the_published_config_is_the_full_model():
    assert Video(str(published("wan/wan21_original"))).config == FULL
