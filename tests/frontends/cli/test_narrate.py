"""The speech command on documents. Its files are read back with FFmpeg's own programs."""

import errno
import json
import random
import shutil
import signal
import subprocess
import sys
import time
import wave
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers import ROOT
from tests.workloads.speech.recordings import AUSTEN
from zerostream.frontends.cli import main
from zerostream.pipelines.narration import takes
from zerostream.workloads.speech import narration_request as request

for module in ("av", "bs4", "mdit_py_plugins", "sentencex"):
    pytest.importorskip(module)
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs ffmpeg")

BOOK = "---\ntitle: Tides; é\n---\n# One\n\nMott <3 x --> y. [pause:1s] Go.\n\n# Two\n\nANNA: Yes.\n\nGo.\n"
TEXTS = ["One", "Mott <3 x --> y.", "Go.", "Two", "ANNA: Yes.", "Go."]
TINY = ["--model", "seeded-tiny", "--use", "none"]
FRAMES = 3
SHORT_SEGMENTS = """
from zerostream.frontends.cli import main
from zerostream.workloads.speech import narration_request as request
request.runaway_cap = lambda tokens, *rest: 2 + tokens
raise SystemExit(main())
"""


@pytest.fixture(autouse=True)
def _book(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(request, "runaway_cap", lambda *given: FRAMES)
    # Drawn seeds differ but repeat, as a rare one ends a segment before FRAMES.
    monkeypatch.setattr("zerostream.core.requests.secrets", SimpleNamespace(randbelow=random.Random(0).randrange))
    of = request.NarrationRequest.of  # the codec would spend most of its time on padding
    monkeypatch.setattr(request.NarrationRequest, "of", lambda *given: replace(of(*given), chunk_frames=(1, FRAMES)))
    monkeypatch.chdir(tmp_path)
    Path("book.md").write_text(BOOK)


@pytest.fixture
def speak(capsys):
    def speak(out, *flags):
        assert main(["speech", "--file", "book.md", "--out", out, "--json", *TINY, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return speak


def samples(name):
    with wave.open(name) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


def probe(name, *entries):
    command = ["ffprobe", "-v", "error", "-of", "json", *entries, name]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def cues(name):
    packets = probe(name, "-show_packets")["packets"]
    return [(float(each["pts_time"]), float(each["pts_time"]) + float(each["duration_time"])) for each in packets]


def segments(audio, subtitles):
    return [samples(audio)[round(start * 24_000) : round(end * 24_000)].tobytes() for start, end in cues(subtitles)]


def test_a_dry_run_needs_no_output_and_no_weights(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    command = ["speech", "--file", "book.md", "--dry-run", "--cast", "ANNA=serena", "--cast", "BOB=ryan"]
    assert main([*command, "--say", "Mott=Mot", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [each["text"] for each in shown["segments"]] == ["One", "Mot <3 x --> y.", "Go.", "Two", "Yes.", "Go."]
    assert [each["voice"] for each in shown["segments"]] == [*["aiden"] * 4, "serena", "aiden"]
    assert "BOB is in the cast, but no line" in shown["notes"][0]
    assert main(command) == 0
    assert "5   0.9 s  ANNA (serena): Yes." in capsys.readouterr().out
    assert main([*command, "--cast", "EVE=nobody"]) == 1
    assert "Unknown speaker 'nobody'" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["book.md"]


@needs_ffmpeg
@pytest.mark.parametrize(("name", "speed"), [pytest.param("a.srt", 1, marks=pytest.mark.slow), ("a.VTT", 1.25)])
def test_subtitles_give_the_times_at_which_there_is_sound(speak, name, speed):
    speak("a.wav", "--subtitles", name, "--speed", str(speed), "--say", "Mott=Mot")
    times, sound = cues(name), samples("a.wav").copy()
    gaps = [start - end for (_, end), (start, _) in pairwise(times)]
    assert gaps == pytest.approx([0.9 / speed, 1, 2 / speed, 0.9 / speed, 0.6 / speed], abs=0.002)
    assert times[-1][1] == pytest.approx(len(sound) / 24_000, abs=0.001)
    for start, end in times:
        assert end - start == pytest.approx(FRAMES * 0.08 / speed, abs=0.002)
        assert sound[round(start * 24_000) :][:240].any()
        sound[max(0, round(start * 24_000) - 24) : round(end * 24_000) + 24] = 0
    assert not sound.any()
    assert main(["speech", "--file", name, "--dry-run"]) == 0
    assert "Mott" in Path(name).read_text()


@needs_ffmpeg
def test_the_suffix_chooses_the_format(speak):
    formats = {
        "a.FLAC": ("flac", "flac"),
        "a.mp3": ("mp3", "mp3"),
        "a.Opus": ("ogg", "opus"),
        "a.m4a": ("mov", "aac"),
        "a: 100%d.M4B": ("mov", "aac"),
    }
    speak("a.wav")
    for name, expected in formats.items():
        shutil.copytree("a.wav.takes", f"{name}.takes")
        assert speak(name)["steps"] == 0
        first, found = Path(name).read_bytes(), probe(f"file:{name}", "-show_format", "-show_streams", "-show_chapters")
        assert (found["format"]["format_name"].split(",")[0], found["streams"][0]["codec_name"]) == expected
        assert float(found["format"]["duration"]) == pytest.approx(6 * 0.24 + 5.4, abs=0.1)
        assert (found["format"].get("tags") or found["streams"][0]["tags"])["title"] == "Tides; é"
        chapters = [(each["tags"]["title"], float(each["start_time"])) for each in found["chapters"]]
        assert chapters == [("One", 0), ("Two", pytest.approx(3 * 0.24 + 3.9, abs=0.002))]
        speak(name)
        assert Path(name).read_bytes() == first


@needs_ffmpeg
@pytest.mark.parametrize(
    "voice", [[], pytest.param(["--instruct", "Low."], marks=pytest.mark.slow)], ids=["preset", "designed"]
)
def test_a_retake_changes_only_its_segments(speak, voice):
    def take(*flags):
        receipt = speak("a.wav", "--subtitles", "a.srt", *voice, *flags)
        return receipt["steps"] // FRAMES, segments("a.wav", "a.srt")

    (_, first), (made, second), (_, third) = take(), take("--retake", "1,3"), take("--retake", "3")
    assert len(set(first)) == 6
    assert (made, [one != other for one, other in zip(first, second, strict=True)]) == (2, [1, 0, 1, 0, 0, 0])
    assert [one != other for one, other in zip(second, third, strict=True)] == [0, 0, 1, 0, 0, 0]
    assert third[2] != first[2]
    assert take() == (0, third)
    assert len(list(Path("a.wav.takes").glob("*.pcm"))) == 6


@pytest.mark.slow
@needs_ffmpeg
def test_an_edit_remakes_only_what_it_touches(speak):
    assert main(["voice", str(AUSTEN), "--out", "anna.safetensors", "--model", "seeded-tiny"]) == 0
    main(["speech", "--file", "book.md", "--out", "a.wav", "--subtitles", "a.srt", "--seed", "1", *TINY])
    before = segments("a.wav", "a.srt")
    Path("book.md").write_text(BOOK.replace("# Two", "New.\n\n# Two"))
    flags = ["--subtitles", "a.srt", "--say", "Mott=Mot", "--cast", "ANNA=anna.safetensors"]
    assert main(["speech", "--file", "book.md", "--out", "a.wav", *TINY, *flags]) == 0
    assert [each in before for each in segments("a.wav", "a.srt")] == [1, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("failure", "flags"),
    [
        (KeyboardInterrupt(), []),
        pytest.param(
            OSError(errno.ENOSPC, "No space left on device"),
            ["--instruct", "Low.", "--retake", "2,5", "--speed", "1.1"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["interrupted", "full disk in a retake"],
)
def test_a_run_that_was_stopped_carries_on(speak, monkeypatch, capsys, failure, flags):
    speak("whole.wav", "--seed", "7", *flags)
    Path("a.wav").write_bytes(b"what was there")
    keep = takes.Takes.keep

    def failing(self, chunk):
        if chunk.segment == 4:
            raise failure
        keep(self, chunk)

    with monkeypatch.context() as patch:
        patch.setattr(takes.Takes, "keep", failing)
        assert main(["speech", "--file", "book.md", "--out", "a.wav", "--seed", "7", *TINY, *flags]) in (1, 130)
    assert capsys.readouterr().err.endswith(("stopped.\n", "No space left on device.\n"))
    assert Path("a.wav").read_bytes() == b"what was there"
    receipt = speak("a.wav", *flags)
    assert (receipt["seed"], receipt["kept_segments"], receipt["steps"]) == (7, 3, 3 * FRAMES)
    assert receipt["runaway_segments"] == [1, 2, 3, 4, 5, 6]
    assert Path("a.wav").read_bytes() == Path("whole.wav").read_bytes()


def test_a_dry_run_lists_the_chapters_and_shows_the_chosen_ones(capsys):
    Path("book.md").write_text("Before.\n\n" + "".join(f"# Part {number}\n\nText.\n\n" for number in range(2, 11)))
    command = ["speech", "--file", "book.md", "--dry-run"]
    assert main([*command, "--chapters", "9, 2-3,3", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [each["number"] for each in shown["segments"]] == [2, 3, 4, 5, 16, 17]
    assert [each["title"] for each in shown["chapters"] if each["chosen"]] == ["Part 2", "Part 3", "Part 9"]
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["10", "00:03", "18-19", "Part", "10"]
    for wrong in ("5-2", "0", "two", "1,"):
        with pytest.raises(SystemExit):
            main([*command, "--chapters", wrong])


@needs_ffmpeg
@pytest.mark.parametrize(
    "voice", [[], pytest.param(["--instruct", "Low."], marks=pytest.mark.slow)], ids=["preset", "designed"]
)
def test_a_chapter_sounds_as_it_does_in_the_book_and_the_others_keep_their_takes(speak, voice):
    part = speak("a.wav", "--chapters", "2", "--subtitles", "a.srt", *voice)
    second = samples("a.wav")
    assert (part["segments"], part["steps"], cues("a.srt")[0][0]) == (3, 3 * FRAMES, 0)
    assert speak("a.wav", "--chapters", "1", *voice)["kept_segments"] == 0
    assert speak("a.wav", *voice)["kept_segments"] == 6
    speak("whole.wav", "--seed", str(part["seed"]), *voice)
    assert Path("a.wav").read_bytes() == Path("whole.wav").read_bytes()
    np.testing.assert_array_equal(samples("a.wav")[-len(second) :], second)
    shutil.copytree("a.wav.takes", "a.mp3.takes")
    speak("a.mp3", "--chapters", "2", *voice)
    assert [each["tags"]["title"] for each in probe("a.mp3", "-show_chapters")["chapters"]] == ["Two"]


@needs_ffmpeg
def test_the_cover_comes_from_the_document_or_the_flag_and_a_bad_one_costs_a_note(speak):
    from PIL import Image

    def cover(*flags):
        notes = speak("a.m4b", *flags)["notes"]
        widths = [each["width"] for each in probe("a.m4b", "-show_streams")["streams"] if "width" in each]
        return widths, any("cover was left out" in note for note in notes)

    Path("book.md").write_text("---\ncover-image: front.png\n---\nGo.")
    assert cover() == ([], True)
    Image.new("RGB", (20, 30)).save("front.png")
    Image.new("RGB", (40, 30)).save("other.webp")
    assert (cover(), cover("--cover", "other.webp")) == (([20], False), ([40], False))
    for version in ("epub2", "epub3") if shutil.which("pandoc") else ():
        subprocess.run(["pandoc", "book.md", "-t", version, "-o", "a.epub"], check=True, capture_output=True)
        assert cover("--file", "a.epub") == ([20], False)


@pytest.mark.parametrize("flags", [["--speed", "2"], ["--max-frames", "7"], ["--chapters", "2"]])
def test_the_receipt_gives_the_length_of_the_file(speak, flags):
    Path("book.md").write_text(f"{BOOK}[pause:1s]")
    for _ in ("made", "kept"):
        assert speak("a.wav", *flags)["audio_seconds"] == pytest.approx(len(samples("a.wav")) / 24_000, abs=0.005)


@pytest.mark.parametrize(
    "summed", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["with checksums", "from before them"]
)
def test_a_take_that_was_zeroed_or_cut_short_is_made_again(speak, summed):
    speak("a.wav")
    whole, frame = Path("a.wav").read_bytes(), takes.FRAME_BYTES
    harms = [
        lambda sound: bytes(len(sound)),
        lambda sound: sound[:frame] + bytes(2 * frame),
        lambda sound: sound[:4096],
    ]
    if summed:
        harms += [lambda sound: sound[:frame], lambda sound: sound[::-1]]
    else:
        Path("a.wav.takes/checksums").unlink()
    for harm, take in zip(harms, Path("a.wav.takes").glob("*.pcm"), strict=False):
        take.write_bytes(harm(take.read_bytes()))
    receipt = speak("a.wav")
    assert (len(receipt["damaged_segments"]), receipt["kept_segments"]) == (len(harms), 6 - len(harms))
    assert any("damaged on disk" in note for note in receipt["notes"])
    assert Path("a.wav").read_bytes() == whole


def test_the_file_is_encoded_while_later_lines_are_made(speak, monkeypatch):
    order, keep = [], takes.Takes.keep
    monkeypatch.setattr(takes.Takes, "keep", lambda self, chunk: order.append("made") or keep(self, chunk))
    monkeypatch.setattr("zerostream.media.audio_parts.ParallelEncoder.add", lambda self, pcm: order.append("encoded"))
    speak("a.m4b")
    assert list(pairwise(order)).count(("encoded", "made")) == 5


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path):
    Path("book.md").write_text("# Tides\n\n" + "".join(f"- {number}\n" for number in range(12)))
    command = [sys.executable, "-c", SHORT_SEGMENTS, "speech", "--file", tmp_path / "book.md", "--seed", "3", *TINY]
    subprocess.run([*command, "--out", tmp_path / "whole.m4b"], cwd=ROOT, check=True, capture_output=True)
    chance = random.Random(0)
    for count, how in ((2, signal.SIGKILL), (5, signal.SIGINT), (13, signal.SIGKILL)):
        with subprocess.Popen([*command, "--out", tmp_path / "a.m4b"], cwd=ROOT, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None and len(list(Path("a.m4b.takes").glob("*.pcm"))) < count:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.1))
            run.send_signal(how)
        assert run.returncode != 0 or count == 13
    subprocess.run([*command, "--out", tmp_path / "a.m4b"], cwd=ROOT, check=True, capture_output=True)
    assert Path("a.m4b").read_bytes() == Path("whole.m4b").read_bytes()
    assert [path.name for path in Path().glob(".*")] == []


@needs_ffmpeg
@pytest.mark.parametrize("source", [["--file", "book.md"], ["Hello.", "--max-frames", "4", "--speed", "2"]])
def test_a_pipe_gets_a_wav_and_nothing_else(capfdbinary, source):
    assert main(["speech", *source, "--out", "-", "--subtitles", "a.srt", "--json", *TINY]) == 0
    piped, said = capfdbinary.readouterr()
    command = ["ffmpeg", "-v", "error", "-i", "-", "-f", "s16le", "-"]
    decoded = subprocess.run(command, input=piped, capture_output=True, check=True).stdout
    assert decoded == piped[44:]
    assert len(decoded) / 48_000 == pytest.approx(cues("a.srt")[-1][1], abs=0.001)
    assert json.loads(said.splitlines()[-1])["steps"] > 0
    assert sorted(path.name for path in Path().iterdir()) == ["a.srt", "book.md"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("speech Hi --out a.xyz", "must be .wav, .flac, .mp3, .opus, .m4a or .m4b"),
        ("speech Hi --out a.wav --subtitles a.txt", "must be .srt or .vtt"),
        ("video Hi --out a.gif", "must be .mp4"),
        ("voice me.wav --out a.wav", "must be .safetensors"),
        ("compare speech Hi --out a.xyz", "must be .wav"),
        ("ablate text Hi --report a.md", "must be .json"),
        ("speech Hi --reference me.wav --out me.wav", "would replace the input me.wav"),
        ("speech Hi --reference me.wav --out folder/../link.wav", "would replace the input"),
        ("speech Hi --reference link.wav --out hard.a.wav", "would replace the input"),
        ("speech Hi --cast A=me.wav --out me.wav", "would replace the input"),
        ("speech --file in.srt --out a.wav --subtitles in.srt", "would replace the input"),
        ("speech Hi --say in.srt --out a.wav --subtitles in.srt", "would replace the input"),
        ("compare speech Hi --reference me.wav --out hard.wav", "would replace the input"),
        ("voice me.wav --out me.wav", "would replace the input"),
        ("voice me.wav --model folder --out folder/model.safetensors", "would replace the input"),
        ("ablate text Hi --model folder --report folder/config.json", "would replace the input"),
        ("speech --file book.md --out a.wav --retake 7", "no segment 7 to retake: there are 6"),
        ("speech --file book.md --out a.wav --retake 1 --model seeded-tiny", "give the --seed"),
        ("speech Hi --out a.wav --retake 1", "needs a document"),
        ("speech --file book.md --out a.wav --chapters 1,2-9", "no chapter 3: the last is 2"),
        ("speech --file book.md --out a.wav --chapters 2 --retake 1", "it is in another chapter"),
        ("speech Hi --out a.wav --chapters 1", "Only a document has chapters"),
        ("speech Hi --out a.wav --cover me.wav", "no place for a cover"),
        ("speech Hi --out a.m4b --cover me.wav", "not a picture"),
        ("speech Hi --out a.wav --speed nan", "speed must be from"),
        ("speech --file book.md --out a.wav --say missing.txt", "'missing.txt' cannot be read"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(capsys, monkeypatch, command, cause):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    Path("folder").mkdir()
    for name in ("me.wav", "in.srt", "folder/config.json", "folder/model.safetensors"):
        Path(name).write_text("mine")
    Path("link.wav").symlink_to("me.wav")
    Path("hard.a.wav").hardlink_to("me.wav")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert main(command.split()) == 1
    said = capsys.readouterr().err
    assert (cause in said, said.count("\n")) == (True, 1), said
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.parametrize(
    "command",
    [
        "speech Hi --max-frames 9 --out a.wav",
        "speech Hi --max-frames 9 --out a.m4b",
        f"voice {AUSTEN} --out a.safetensors",
        "video Fox --seconds 1 --out a.mp4",
    ],
    ids=range(4),
)
def test_a_write_that_fails_leaves_the_file_that_was_there(capsys, monkeypatch, command):
    resource, out = pytest.importorskip("resource"), Path(command.split()[-1])
    out.write_text("mine")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or a first import would leave its .pyc cut short
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main([*command.split(), "--model", "seeded-tiny"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, out.read_text()) == (1, "mine")
    assert f"Cannot write {out}: File too large." in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {out.name, "book.md"}
