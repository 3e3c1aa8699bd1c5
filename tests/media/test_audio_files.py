"""Long recordings, encoded in parts. FFmpeg's own programs read them back."""

import io
import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.workloads.speech.recordings import AUSTEN
from zerostream.core.errors import RequestError, RunError
from zerostream.media import audio_parts
from zerostream.media.audio_files import audio_file, lost_chapters
from zerostream.media.tags import Cover, Span, Tags

pytest.importorskip("av")
Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs ffmpeg")

RATE = 24_000
TAGGED = ["a.m4b", "a.mp3", "a.opus", "a.flac"]


def ffmpeg(path, *arguments):
    ran = subprocess.run(["ffmpeg", "-v", "error", "-i", path, *arguments, "-"], capture_output=True, check=True)
    assert ran.stderr == b""
    return ran.stdout


def decoded(path):
    return np.frombuffer(ffmpeg(path, "-map", "0:a", "-ar", str(RATE), "-f", "s16le"), "<i2").astype(float)


def probe(path):
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_format", "-show_streams", "-show_chapters", path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def write(path, sound, tags=None, step=10**9):
    with audio_file(path, tags) as add:
        for start in range(0, len(sound), step):
            add(sound[start : start + step].astype("<i2").tobytes())
    return path


def picture(kind, size=(60, 90)):
    Image.effect_noise(size, 60).convert("RGB").save(content := io.BytesIO(), kind)
    return content.getvalue()


@pytest.mark.parametrize("name", TAGGED[:3])
@pytest.mark.parametrize("source", ["speech", "tone"])
def test_parts_leave_no_seam(tmp_path, monkeypatch, name, source):
    """A tone has no quiet place to cut in, and shows the least slip or click.

    Near a cut, no 20 ms may be further from the source than twice the worst that one encoder makes of that sound.
    """
    times = np.arange(14 * RATE) / RATE
    tone = np.rint(9000 * np.sin(2 * np.pi * (220 + 3 * times) * times))
    sound = tone if source == "tone" else np.resize(decoded(AUSTEN), len(times))
    whole = decoded(write(tmp_path / f"whole-{name}", sound))
    cuts, in_a_process = [], audio_parts._in_a_process
    monkeypatch.setattr(audio_parts, "PART_SECONDS", 5)
    monkeypatch.setattr(audio_parts, "_in_a_process", lambda part: cuts.append(part) or in_a_process(part))
    parts = decoded(write(tmp_path / name, sound, step=7001))
    assert (len(cuts), len(parts)) == (2, len(whole))
    errors = [np.sqrt(((each[: len(sound)] - sound) ** 2).reshape(-1, 480).mean(1))[10:-10] for each in (whole, parts)]
    assert errors[1].max() < 2 * errors[0].max() < np.abs(sound).max() / 2
    assert errors[1].mean() < 1.2 * errors[0].mean()


def test_the_file_depends_on_the_samples_alone(tmp_path, monkeypatch):
    sound = np.resize(decoded(AUSTEN), 13 * RATE)
    monkeypatch.setattr(audio_parts, "PART_SECONDS", 5)
    first = write(tmp_path / "a.m4b", sound).read_bytes()
    monkeypatch.setattr(audio_parts, "cores", lambda: 1)
    assert write(tmp_path / "b.m4b", sound, step=999).read_bytes() == first
    np.testing.assert_array_equal(decoded(write(tmp_path / "a.flac", sound, step=9999)), sound)
    assert float(probe(tmp_path / "a.flac")["format"]["duration"]) == 13


def test_an_encoder_that_dies_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_parts, "PART_SECONDS", 5)
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    with pytest.raises(RunError, match="could not be encoded"):
        write(tmp_path / "a.mp3", np.zeros(8 * RATE))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_file_has_its_cover_and_every_one_of_300_chapters(tmp_path, name, kind):
    chapters = [Span(number * 240, (number + 1) * 240, f"Глава {number}") for number in range(300)]
    cover = picture(kind)
    found = probe(path := write(tmp_path / name, np.zeros(3 * RATE), Tags("Tides é", "Ré", Cover.of(cover), chapters)))
    assert [(each["tags"]["title"], round(float(each["start_time"]) * RATE)) for each in found["chapters"]] == [
        (each.text, each.start) for each in chapters
    ]
    tags = {**found["streams"][0].get("tags", {}), **found["format"].get("tags", {})}
    assert (tags["title"], tags["artist"]) == ("Tides é", "Ré")
    assert [each["disposition"]["attached_pic"] for each in found["streams"] if each["codec_type"] == "video"] == [1]
    assert ffmpeg(path, "-map", "0:v", "-c", "copy", "-f", "image2pipe") == cover
    assert b"chpl" not in path.read_bytes()


@pytest.mark.parametrize("count", [255, 300, 600])
def test_an_mp3s_table_of_contents_counts_every_chapter(tmp_path, count):
    """FFmpeg reads the chapters without it, and other players go by it."""
    chapters = [Span(number * 24, (number + 1) * 24, "x") for number in range(count)]
    content = write(tmp_path / "a.mp3", np.zeros(RATE), Tags(chapters=chapters)).read_bytes()
    tables = {}
    for frame in content.split(b"CTOC")[1:]:
        name, _, rest = frame[6:].partition(b"\0")
        tables[name] = (rest[0], rest[2:].split(b"\0")[: rest[1]])

    def leaves(name):
        return [leaf for child in tables[name][1] for leaf in leaves(child)] if name in tables else [name]

    (top,) = (name for name, (flags, _) in tables.items() if flags & 2)
    assert leaves(top) == [frame[6:].partition(b"\0")[0] for frame in content.split(b"CHAP")[1:]]
    assert len(leaves(top)) == count


def test_a_format_with_too_little_room_for_the_chapters_says_so(tmp_path):
    assert [bool(lost_chapters(tmp_path / name, 1001)) for name in TAGGED] == [False, False, True, True]
    assert lost_chapters(tmp_path / "a.opus", 1000) == []


def test_a_cover_of_another_kind_becomes_a_jpeg():
    for content in (picture("GIF"), picture("WEBP"), picture("PNG", (3000, 30))):
        assert Image.open(io.BytesIO(Cover.of(content).content)).format == "JPEG"
    for content in (b"<svg/>", picture("JPEG")[:900]):
        with pytest.raises(RequestError, match="not a picture"):
            Cover.of(content)
