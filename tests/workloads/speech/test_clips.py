import struct
import wave

import numpy as np
import pytest

from tests.workloads.speech.recordings import AUSTEN, save
from zerostream.core.errors import RequestError
from zerostream.media import recordings
from zerostream.workloads.speech.cloning.clip import read_clip

pytest.importorskip("av")


@pytest.fixture(scope="module")
def clean():
    return read_clip(AUSTEN)


def refusal(path):
    with pytest.raises(RequestError) as caught:
        read_clip(path)
    assert "\n" not in str(caught.value)
    assert str(path.parent) not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("16.wav", {}),
        ("phone.wav", {"rate": 8000}),
        ("24.wav", {"codec": "pcm_s24le", "rate": 44_100, "layout": "stereo"}),
        ("float.wav", {"codec": "pcm_f32le", "rate": 48_000, "layout": "stereo"}),
        ("a.flac", {"codec": "flac", "rate": 22_050}),
        ("a.mp3", {"codec": "libmp3lame", "rate": 44_100, "layout": "stereo"}),
        ("a.m4a", {"codec": "aac", "rate": 44_100}),
        ("a.ogg", {"codec": "libopus", "rate": 48_000}),
        ("browser.webm", {"codec": "libopus", "rate": 48_000, "live": "1"}),  # with no duration or index
    ],
)
def test_every_format_gives_the_same_sound(clean, tmp_path, name, given):
    found = read_clip(save(tmp_path / name, clean, **given).rename(tmp_path / "no suffix: é"))
    assert found.dtype == np.float32
    assert len(clean) == 5.3 * 24_000
    assert abs(len(found) - len(clean)) < 0.05 * 24_000
    shared = min(len(found), len(clean))
    assert np.corrcoef(found[:shared], clean[:shared])[0, 1] > 0.97
    assert found.std() == pytest.approx(clean.std(), rel=0.07)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda samples: samples * 0, "is silent"),
        (lambda samples: samples * 1e-3 + 0.1, "is silent"),
        (lambda samples: samples[24_000:24_960], "too short: 0.04 s"),
        (lambda samples: np.resize(samples, 31 * 24_000), "too long: the limit is 30 seconds"),
        (lambda samples: np.append(samples, np.nan), "not numbers"),
    ],
)
def test_an_unusable_clip_is_named(clean, tmp_path, edit, cause):
    assert cause in refusal(save(tmp_path / "a.wav", edit(clean), "pcm_f32le"))


def test_a_clip_of_exactly_the_limit_is_taken_whole(clean, tmp_path):
    assert len(read_clip(save(tmp_path / "a.m4a", np.resize(clean, 30 * 24_000), "aac"))) >= 30 * 24_000


@pytest.mark.parametrize("content", [b"", b"Dear diary,\n" * 99, b"\x89PNG\r\n\x1a\n" + bytes(99), b"RIFF\0\0\0\0WAVE"])
def test_a_file_that_is_not_audio_is_named(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    assert "not audio" in refusal(tmp_path / "a.wav")
    assert "'b.wav' cannot be read" in refusal(tmp_path / "b.wav")


def test_a_playlist_is_not_followed(clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "other.wav", clean)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    assert "not audio" in refusal(tmp_path / "list.wav")


def test_a_huge_file_is_refused_after_little_more_than_the_limit(tmp_path, monkeypatch):
    size, decode, decoded = 500_000_000, recordings._mono, []
    with (tmp_path / "huge.wav").open("wb") as file:
        header = (b"RIFF", size + 36, b"WAVEfmt ", 16, 1, 1, 24_000, 48_000, 2, 16, b"data", size)
        file.write(struct.pack("<4sI8sIHHIIHH4sI", *header))
        file.truncate(size + 44)
    monkeypatch.setattr(recordings, "_mono", lambda block: decoded.append(block.shape[1]) or decode(block))
    assert "too long" in refusal(tmp_path / "huge.wav")
    assert 30 < sum(decoded) / 24_000 < 33


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("a.mp3", {"codec": "libmp3lame"}, {"codec": "libmp3lame"}),
        ("a.mp3", {"codec": "libmp3lame", "rate": 44_100, "layout": "stereo"}, {"codec": "libmp3lame", "rate": 48_000}),
        ("a.mp3", {"codec": "libmp3lame", "rate": 44_100}, {"codec": "libmp3lame", "rate": 22_050}),
        ("a.aac", {"codec": "aac", "write_id3v2": "1"}, {"codec": "aac", "write_id3v2": "1"}),
        ("a.ogg", {"codec": "libopus", "rate": 48_000}, {"codec": "libopus", "rate": 48_000}),
    ],
)
def test_files_joined_end_to_end_are_heard_one_after_the_other(clean, tmp_path, name, first, second):
    halves = [save(tmp_path / name, half, **given).read_bytes() for half, given in ((clean, first), (-clean, second))]
    (tmp_path / name).write_bytes(b"".join(halves))
    found = read_clip(tmp_path / name)
    assert abs(len(found) - 2 * len(clean)) < 0.25 * 24_000
    match = pytest.importorskip("scipy.signal").correlate(found, clean, "valid") / (clean @ clean)
    assert match[:3000].max() > 0.85
    assert match[-6000:].min() < -0.85


def test_an_mp3_with_a_hole_in_it_is_still_damaged(clean, tmp_path):
    content = bytearray(save(tmp_path / "a.mp3", clean, "libmp3lame").read_bytes())
    content[5000:7000] = bytes(2000)
    (tmp_path / "a.mp3").write_bytes(content)
    assert "damaged" in refusal(tmp_path / "a.mp3")


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.9), (0.9, -1), (1, 1)])
def test_channels_in_opposite_phase_do_not_cancel(clean, tmp_path, gains):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 24_000, 0, "NONE", ""))
        file.writeframes(np.rint(np.outer(clean, gains) * 32767).astype("<i2").tobytes())
    np.testing.assert_allclose(read_clip(tmp_path / "a.wav"), clean * np.abs(gains).mean(), atol=1e-4)
