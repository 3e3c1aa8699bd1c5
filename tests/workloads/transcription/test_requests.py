"""Input, formats and the ways in, on random weights."""

import io
import json
import pickle

import numpy as np
import pytest

import zerostream
from tests.media.test_recordings import timed, tone
from tests.workloads.speech.recordings import AUSTEN, save
from zerostream.core.errors import RequestError
from zerostream.frontends.cli import main
from zerostream.media.recordings import read_recording
from zerostream.media.subtitles import TranscriptSegment
from zerostream.workloads.transcription import Transcription, sound

av = pytest.importorskip("av")


@pytest.fixture(scope="module")
def model():
    return zerostream.load("transcription", "seeded-tiny")


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles_with_the_receipts_times(model, format):
    chunks = list(model.stream(AUSTEN, format=format))
    late = TranscriptSegment(99, 3599.5, 3661.02, " two\n\nlines")
    expected = [cue for segment in (*(chunk.segment for chunk in chunks), late) if segment for cue in segment.cues()]
    written = model.join(chunks) + late.written(format, len(expected))
    with av.open(io.BytesIO(written.encode())) as container:
        assert container.format.name == {"srt": "srt", "vtt": "webvtt"}[format]
        cues = [(packet.pts, bytes(packet).decode()) for packet in container.demux() if packet.size]
    assert set(cues) == {(round(cue.start * 1000), cue.text) for cue in expected}  # FFmpeg drops repeats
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


def test_samples_with_their_rate_give_what_their_file_gives(model):
    samples = (read_recording(AUSTEN, 16_000, 30) * 32768).astype(np.int16)
    written = {
        model.join(model.stream(given, format="json")) for given in (AUSTEN, (samples, 16_000), (16_000, samples))
    }
    assert len(written) == 1
    assert json.loads(written.pop())["segments"]


def test_the_receipt_says_that_there_are_other_tracks(model, tmp_path):
    file = timed(tmp_path / "a.mkv", [(0, tone(1))], [(0, read_recording(AUSTEN, 24_000, 30)[:120_000])])
    for track in (1, 2):
        assert bool(model.join(stream := model.stream(file, track=track))) == (track == 2)
        assert f"audio track {track} of 2" in stream.receipt.notes[-1]


def test_a_cancelled_stream_has_the_words_so_far(model, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 600 * 8000)
    with model.stream(save(tmp_path / "long.wav", np.repeat(noise, 3), rate=8000), vad=False) as stream:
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
        ({"track": 2}, "no track 2: the recording has 1"),
        ({"track": 0}, "from 1"),
        ({"file": np.zeros(16_000)}, "with its rate"),
        ({"file": (np.zeros(16_000), 1)}, "sample rate"),
        ({"file": (np.zeros(100), 16_000)}, "too short"),
        ({"file": (np.full(16_000, np.nan), 16_000)}, "not numbers"),
        ({"file": (np.zeros((2, 2, 16_000)), 16_000)}, "one dimension"),
        ({"file": (np.broadcast_to(np.float32(0), 13 * 3600 * 8000), 8000)}, "limit is 12 hours"),
    ],
)
def test_bad_input_is_refused(model, given, message):
    with pytest.raises(RequestError, match=message):
        model.stream(**{"file": AUSTEN, **given})


def test_a_long_file_is_measured_before_it_is_decoded_and_its_request_stays_small(tmp_path, monkeypatch):
    whisper, path = Transcription("seeded-tiny"), save(tmp_path / "a.flac", np.zeros(24_000 * 400), "flac", 1000)
    request = whisper.request(path)
    assert (round(request.seconds), len(pickle.dumps(request)) < 2e6) == (400, True)
    monkeypatch.setattr(sound, "MAX_HOURS", 0.1)
    monkeypatch.delattr(av, "AudioResampler")
    with pytest.raises(RequestError, match="limit is 6 minutes"):
        whisper.request(path)
