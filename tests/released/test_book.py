"""A book's takes, as release ddff3e0 named and left them. Do not edit anything in `book/`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from zerostream.frontends.cli import main
from zerostream.pipelines.narration.takes import Takes
from zerostream.workloads.speech.router import Router

HERE = Path(__file__).parent
NAMES = json.loads((HERE / "book" / "takes.json").read_text())
CAST, DESIGNED, CLONED = NAMES


def test_a_half_made_book_resumes_with_its_take_and_its_seed(tmp_path, monkeypatch, capsys):
    pytest.importorskip("av")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(shutil.copytree(HERE / "book", tmp_path / "book"))
    (take,) = Path("book.wav.takes").glob("*.pcm")
    sound, written = take.read_bytes(), take.stat().st_mtime_ns
    command = "speech --model seeded-tiny --file book.txt --out book.wav --use none --json"
    assert main([*command.split(), *CAST.split()]) == 0
    receipt = json.loads(capsys.readouterr().out)
    assert (receipt["seed"], receipt["kept_segments"], receipt["segments"]) == (3, 1, 3)
    assert sorted(file.name for file in take.parent.glob("*.pcm")) == NAMES[CAST]
    assert take.stat().st_mtime_ns == written
    assert Path("book.wav").read_bytes()[44:].startswith(sound)


@pytest.mark.parametrize(
    ("flags", "given"), [(DESIGNED, {"instruct": "Low."}), (CLONED, {"voice": HERE / "voice.safetensors"})]
)
def test_the_takes_of_other_voices_are_found_too(tmp_path, flags, given):
    request = Router("seeded-tiny").request(file=HERE / "book" / "book.txt", seed=3, **given)
    assert sorted(file.name for file in Takes(tmp_path, request, ([], "float32"))._files) == NAMES[flags]
