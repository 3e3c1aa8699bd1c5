"""Every format decodes to what went in, streams as it is fed, and has one result however it was fed."""

import io
import sys
import wave

import numpy as np
import pytest

from zerostream.core.errors import RequestError
from zerostream.media.encoders import FORMATS, AudioEncoder, Tempo

av = pytest.importorskip("av")

TONE = np.rint(12_000 * np.sin(2 * np.pi * 440 * np.arange(48_000) / 24_000)).astype("<i2").tobytes()
HEADLESS = ("pcm", "ulaw", "alaw")


def pieces(coder, size=3840):
    return [*(coder.add(TONE[at : at + size]) for at in range(0, len(TONE), size)), coder.finish()]


def decoded(content, format, rate):
    """(samples, their rate)"""
    told = {"format": FORMATS[format].container, "options": {"sample_rate": str(rate)}} if format in HEADLESS else {}
    with av.open(io.BytesIO(content), "r", **told) as file:
        frames = list(file.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize("rate", [8000, 24_000, 48_000])
@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_decodes_and_does_not_depend_on_its_pieces(format, rate):
    made = pieces(AudioEncoder(format, rate))
    samples, found = decoded(b"".join(made), format, rate)
    assert found == (48_000 if format == "opus" else rate)
    assert 2 <= len(samples) / found < 2.25  # mp3 and aac pad to whole frames
    assert pitch(samples, found) == pytest.approx(440, abs=1)
    assert len(b"".join(made[:13])) > 0.3 * len(b"".join(made))
    assert b"".join(pieces(AudioEncoder(format, rate), 10_002)) == b"".join(made)


@pytest.mark.parametrize("format", ["pcm", "wav", "flac"])
def test_lossless_formats_keep_every_sample(format):
    assert decoded(b"".join(pieces(AudioEncoder(format))), format, 24_000)[0].tobytes() == TONE


@pytest.mark.parametrize("format", ["mp3", "opus", "flac", "wav"])
def test_a_file_states_its_length(format, tmp_path):
    assert not any(pieces(AudioEncoder(format, file=tmp_path / "tone")))
    with av.open(tmp_path / "tone") as file:
        assert file.duration / 1e6 == pytest.approx(2, abs=0.07)
    if format == "wav":
        with wave.open(str(tmp_path / "tone")) as file:
            assert file.getnframes() == 48_000


@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_may_end_before_any_sound(format):
    assert len(AudioEncoder(format, speed=1.5).finish()) < 200


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    made = b"".join(pieces(Tempo(speed)))
    samples = np.frombuffer(made, "<i2")
    assert len(samples) == pytest.approx(48_000 / speed, rel=0.05)
    assert pitch(samples, 24_000) == pytest.approx(440, abs=3)
    assert b"".join(pieces(AudioEncoder("pcm", speed=speed), 10_002)) == made


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"format": "ogg"}, "ogg"), ({"rate": 23_000}, "23000 Hz"), ({"speed": 5}, "speed"), ({"speed": np.nan}, "speed")],
)
def test_what_cannot_be_made_is_refused(arguments, cause):
    with pytest.raises(RequestError, match=cause):
        AudioEncoder(**{"format": "mp3", **arguments})


def test_plain_pcm_needs_no_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert b"".join(pieces(AudioEncoder("pcm"))) == TONE
