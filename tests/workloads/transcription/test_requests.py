"""Input, formats and the ways in, on random weights."""

import io
import json

import numpy as np
import pytest

import zerostream
from tests.workloads.speech.recordings import AUSTEN, save
from zerostream.core.errors import RequestError
from zerostream.frontends.cli import main
from zerostream.media.subtitles import TranscriptSegment
from zerostream.workloads.transcription import Transcription, workload

av = pytest.importorskip("av")


@pytest.fixture(scope="module")
def model():
    return zerostream.load("transcription", "seeded-tiny")


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles_with_the_receipts_times(model, format):
    stream = model.stream(AUSTEN, format=format)
    written, segments = model.join(stream), stream.receipt.details["segments"]
    segments.append({"number": 99, "start": 3599.5, "end": 3661.02, "text": " two\n\nlines"})
    written += TranscriptSegment(**segments[-1]).written(format)
    with av.open(io.BytesIO(written.encode())) as container:
        assert container.format.name == {"srt": "srt", "vtt": "webvtt"}[format]
        cues = [(packet.pts, bytes(packet).decode()) for packet in container.demux() if packet.size]
    assert cues == [(round(each["start"] * 1000), " ".join(each["text"].split())) for each in segments]
    assert "01:01:01" in written
    assert len(cues) > 1


def test_words_stay_text_in_webvtt():
    assert TranscriptSegment(1, 0, 1, "<b> --> &").written("vtt").splitlines()[1] == "&lt;b&gt; --&gt; &amp;"


def test_the_command_prints_the_text_or_the_receipt(capsys):
    command = ["transcribe", str(AUSTEN), "--model", "seeded-tiny", "--language", "French", "--use", "fusion"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    receipt = json.loads(capsys.readouterr().out)
    assert printed == receipt["text"] + "\n" != "\n"
    assert (receipt["language"], receipt["engaged"], receipt["weights"]) == ("fr", ["fusion"], "seeded")


def test_a_cancelled_stream_has_the_words_so_far(model, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 600 * 8000)
    with model.stream(save(tmp_path / "long.wav", np.repeat(noise, 3), rate=8000)) as stream:
        first = next(chunk for chunk in stream if chunk.text)
    assert stream.receipt.stop_reason == "cancelled"
    assert stream.receipt.details["text"].startswith(first.text)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"file": None}, "no recording"),
        ({"file": "missing.wav"}, "'missing.wav' cannot be read"),
        ({"file": __file__}, "not audio"),
        ({"file": io.BytesIO()}, "not audio"),
        ({"language": "klingon"}, "'klingon': use auto, en, fr"),
        ({"temperature": 2}, "from 0 to 1"),
        ({"temperature": float("nan")}, "from 0 to 1"),
        ({"prompt": "a " * 300}, "limit is 223"),
        ({"format": "docx"}, "text or srt or vtt"),
    ],
)
def test_bad_input_is_refused(model, given, message):
    with pytest.raises(RequestError, match=message):
        model.stream(**{"file": AUSTEN, **given})


def test_a_recording_over_the_limit_or_of_no_length_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "MAX_MINUTES", 2)
    for seconds, message in ((121, "limit is 2 minutes"), (0.05, "too short")):
        with pytest.raises(RequestError, match=message):
            Transcription("seeded-tiny").request(save(tmp_path / "a.wav", np.zeros(int(seconds * 24_000)), rate=8000))
