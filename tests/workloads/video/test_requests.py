"""What is refused, and how; the command; and the app without a GPU."""

import json

import pytest
import torch

from zerostream.core.errors import RequestError, RunError
from zerostream.frontends.cli import main
from zerostream.weights.hub import Source
from zerostream.workloads.video import Video
from zerostream.workloads.video.spec import VideoSpec


@pytest.fixture
def no_downloads(monkeypatch):
    monkeypatch.setattr(Source, "fetch", lambda *_: pytest.fail("something was downloaded"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompt": " \n"}, "prompt is empty"),
        ({"seconds": 3601}, "at most 3,600 seconds"),
        ({"seconds": float("nan")}, "at most 3,600 seconds"),
        ({"blocks": 5000}, "from 1 to 4,801"),
        ({"blocks": 2, "seconds": 2}, "not both"),
        ({"timeline": "2: rain\nsoon: snow"}, "Line 2 of the timeline must read"),
        ({"timeline": "2:"}, "Line 1 of the timeline must read"),
        ({"timeline": "1:30: snow", "seconds": 100}, "minutes and seconds"),
        ({"timeline": "1:30 snow", "seconds": 100}, "minutes and seconds"),
        ({"timeline": "5: rain\n3: snow"}, "Line 2 .* after the prompt before it"),
        ({"timeline": "0: rain"}, "after the prompt before it"),
        ({"timeline": "12: rain"}, "too late"),
        ({"timeline": ["2: rain"]}, "timeline"),
        ({"decoder": "../vae"}, "taehv or wan"),
    ],
)
def test_bad_input_is_refused_before_anything_is_downloaded(given, cause, no_downloads):
    with pytest.raises(RequestError, match=cause):
        Video().request(**{"prompt": "a river", **given})


def test_a_prompt_over_512_tokens_is_refused(video):
    with pytest.raises(RequestError, match="601 tokens, and the limit is 512"):
        video.request("a " * 600)


def test_a_timeline_as_people_type_it_equals_a_clean_one(video):
    clean = video.request("a", timeline="2: rain\n5.5 cut: snow: heavy", seed=0)
    assert [(cue.block, cue.cut) for cue in clean.cues] == [(0, True), (3, False), (8, True)]
    assert video.request("a", timeline="\ufeff 2s:rain\r\n\r\n5.5\u00a0s\tCUT ：snow: heavy \r\n", seed=0) == clean


def test_the_command_writes_a_file_and_a_receipt(tmp_path, capsys):
    av, out = pytest.importorskip("av"), tmp_path / "a.mp4"
    flags = ["--model", "seeded-tiny", "--blocks", "3", "--timeline", "1.3: rain", "--use", "predictor_graph", "--json"]
    assert main(["video", "a river", "--out", str(out), *flags]) == 0
    receipt = json.loads(capsys.readouterr().out)
    with av.open(out) as file:
        assert file.streams.video[0].frames == receipt["frames"] == 33
    assert receipt["frames_per_second"] > 0
    assert "does not apply" in receipt["skipped"]["predictor_graph"]


def test_without_a_gpu_nothing_is_downloaded(monkeypatch, no_downloads, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    workload, cause = VideoSpec().for_app(None)
    assert (workload.model, "needs a CUDA GPU" in cause) == ("seeded-tiny", True)
    assert main(["video", "a river", "--out", str(tmp_path / "a.mp4")]) == 1
    assert "--model seeded-tiny" in capsys.readouterr().err


def test_a_small_gpu_is_told_what_video_needs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("GPU", (), {"total_memory": 8e9}))
    with pytest.raises(RunError, match="needs 11 GB of GPU memory, and this GPU has 8 GB"):
        Video("seeded").start(torch.device("cuda"), torch.bfloat16, None)
