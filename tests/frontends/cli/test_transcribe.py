"""`zerostream transcribe --out`, on random weights."""

import json
import shutil

import pytest

from tests.workloads.speech.recordings import AUSTEN
from zerostream.frontends.cli import main

pytest.importorskip("av")


@pytest.fixture(autouse=True)
def _in_a_folder_of_recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    for name in ("a.flac", "b ü.flac", "b ü.wav", "old/a.flac", "sound.srt"):
        shutil.copy(AUSTEN, name)
    (tmp_path / "bad.mp3").write_text("not sound")


def transcribe(*arguments):
    return main(["transcribe", *arguments, "--model", "seeded-tiny"])


def test_one_bad_file_stops_no_other_and_no_two_share_a_name(tmp_path, capsys):
    files = ["bad.mp3", "a.flac", "missing.wav", "b ü.flac", "b ü.wav", "old/a.flac", "a.flac"]
    assert transcribe(*files, "--out", "new/folder", "--format", "json", "--word-times", "--translate") == 1
    out, err = capsys.readouterr()
    names = [f"{tmp_path.name}-a.flac", "b ü.flac", "b ü.wav", "old-a.flac"]
    assert out.splitlines() == [f"new/folder/{name}.json" for name in names]
    (written,) = {file.read_text() for file in (tmp_path / "new" / "folder").iterdir()}
    whole = json.loads(written)
    assert (whole["task"], whole["audio_seconds"]) == ("translate", 5.3)
    assert "".join(word["text"] for segment in whole["segments"] for word in segment["words"]).strip() == whole["text"]
    for said in ("bad.mp3: The recording is not audio", "missing.wav: ", "100%", "2 of 6 recordings"):
        assert said in err


def test_one_recording_can_go_to_a_file_whose_suffix_chooses_the_format(tmp_path, capsys):
    assert transcribe("a.flac", "--format", "vtt") == 0
    printed = capsys.readouterr().out
    assert transcribe("a.flac", "--out", "a.vtt", "--json") == 0
    assert (tmp_path / "a.vtt").read_text() + "\n" == printed
    assert json.loads(capsys.readouterr().out)["out"] == "a.vtt"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.flac", "b ü.wav"], "give --out FOLDER"),
        (["a.flac", "b ü.wav", "--out", "a.srt"], "Give a folder"),
        (["a.flac", "--out", "a.srt", "--format", "vtt"], "as srt"),
        (["sound.srt", "--out", ".", "--format", "srt"], "would replace the input"),
        (["a.flac", "--out", "bad.mp3"], "Cannot write bad.mp3"),
        (["a.flac", "b ü.wav", "--out", ".", "--language", "klingon"], "klingon"),
    ],
)
def test_what_cannot_work_is_refused_once_and_before_any_work(arguments, message, capsys):
    assert transcribe(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
