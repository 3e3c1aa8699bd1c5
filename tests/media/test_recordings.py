import io
from fractions import Fraction

import numpy as np
import pytest

from benchmarks.trouble import one_hertz_flac
from tests.workloads.speech.recordings import save
from zerostream.core.errors import RequestError
from zerostream.media.decoding_process import decoded_apart
from zerostream.media.recordings import Losses, Recording, from_array, read_recording

av = pytest.importorskip("av")
RATE = 16_000


def test_a_rate_too_low_for_speech_is_refused_before_anything_is_resampled(monkeypatch):
    content = one_hertz_flac()
    monkeypatch.delattr(av, "AudioResampler")
    with pytest.raises(RequestError, match="sample rate is 1 Hz"):
        read_recording(io.BytesIO(content), 16_000, 1800)


def tone(seconds, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * 24_000)) / 24_000)).astype(np.float32)


def decoded(source, track=1, how=Recording.blocks):
    losses = Losses()
    return np.concatenate(list(how(Recording.open(source, track), RATE, losses))), losses.notes()


def sounding(samples):
    """The seconds at which sound starts and stops, to a tenth."""
    loud = np.abs(samples[: len(samples) // 800 * 800]).reshape(-1, 800).max(1) > 0.2
    return pytest.approx((np.flatnonzero(np.diff(loud, prepend=False, append=False)) / 20).tolist(), abs=0.11)


def timed(path, *tracks):
    """Each track is pieces of (start, samples), of which the container is given the times."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("libopus", 24_000, layout="mono") for _ in tracks]
        for stream, pieces in zip(streams, tracks, strict=True):
            for start, samples in pieces:
                for at in range(0, len(samples), 480):
                    frame = av.AudioFrame.from_ndarray(samples[None, at : at + 480], format="flt", layout="mono")
                    frame.sample_rate, frame.time_base, frame.pts = 24_000, Fraction(1, 24_000), start * 24_000 + at
                    container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mpeg", "mp2"),
        ("a.ts", "aac"),
        ("a.avi", "libmp3lame"),
        ("a.flv", "aac"),
        ("a.wma", "wmav2"),
        ("a.mp4", "aac"),
    ],
)
def test_a_videos_container_gives_its_sound_whole(tmp_path, name, codec):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 44_100, layout="mono", bit_rate=96_000)
        frame = av.AudioFrame.from_ndarray(np.pad(tone(2), 24_000)[None], format="flt", layout="mono")
        frame.sample_rate, frame.time_base, frame.pts = 24_000, Fraction(1, 24_000), 0
        container.mux(stream.encode(frame) + stream.encode())
    samples, notes = decoded(tmp_path / name)
    assert (sounding(samples), notes) == ([1, 3], [])


def test_a_gap_and_a_track_that_starts_late_keep_their_times(tmp_path):
    file = timed(tmp_path / "a.mkv", [(0, tone(2)), (19, tone(1))], [(5, tone(3))])
    assert sounding(decoded(file)[0]) == [0, 2, 19, 20]
    assert sounding(decoded(file, 2)[0]) == [5, 8]
    assert (Recording.open(file).tracks, decoded(file)[1]) == (2, [])


def test_padding_and_tags_between_joined_mp3s_are_no_loss(tmp_path):
    content = save(tmp_path / "a.mp3", tone(2), "libmp3lame").read_bytes()
    samples, notes = decoded(io.BytesIO(content + bytes(3000) + content + bytes(3000)))
    assert (len(samples) / RATE, notes) == (pytest.approx(4, abs=0.25), [])


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "libmp3lame"), ("a.flac", "flac"), ("a.wav", "pcm_s16le")])
def test_a_file_that_is_cut_short_is_read_as_far_as_it_goes(tmp_path, name, codec):
    content = save(tmp_path / name, tone(20), codec).read_bytes()
    samples, notes = decoded(io.BytesIO(content[: len(content) * 53 // 100]))
    assert len(samples) / RATE == pytest.approx(10.5, abs=0.5)
    assert "cut short: its sound stops at 0:10" in notes[-1]


def test_a_bad_frame_loses_only_itself_and_is_named(tmp_path):
    content = bytearray(save(tmp_path / "a.m4a", np.pad(tone(19), (0, 24_000)), "aac").read_bytes())
    with av.open(io.BytesIO(content)) as container:
        bad = next(packet for packet in container.demux() if packet.pts * packet.time_base > 7.2)
    content[bad.pos : bad.pos + bad.size] = b"\xff" * bad.size
    for how in (Recording.blocks, decoded_apart):
        samples, notes = decoded(io.BytesIO(content), how=how)
        assert sounding(samples) == [0, 19]
        assert notes == ["The recording is damaged: a part at 0:07 could not be decoded, so words may be missing."]


def test_an_array_gives_the_same_samples_in_any_of_its_usual_forms():
    expected, stereo = from_array(tone(1), 24_000, RATE), np.stack([tone(1)] * 2)
    assert sounding(expected) == [0, 1]
    for form in (stereo, stereo.T, stereo * [[1], [-1]], (stereo * 32768).astype(np.int16), stereo.astype(np.float64)):
        assert np.abs(from_array(form, 24_000, RATE) - expected).max() < 1e-3
