import io
import json
import subprocess
import sys
import wave

import pytest
import torch

from tests.helpers import ROOT
from zerostream.frontends.cli import main

FIELDS = {"requested", "engaged", "skipped", "weights", "device", "seed", "setup_ms", "first_chunk_ms", "steps"}
FIELDS |= {"steps_per_second", "stop_reason"}
TINY = ["--model", "seeded-tiny", "--seed", "5"]


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise OSError("403 Forbidden\nand more")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)


def test_speech_writes_a_wav_and_prints_only_the_receipt(tmp_path):
    out = tmp_path / "a b.wav"
    command = [sys.executable, "-m", "zerostream", "speech", "Hi.", "--out", out, "--max-frames", "5", "--use", "fp8"]
    done = subprocess.run([*command, *TINY, "--json"], cwd=ROOT, capture_output=True, text=True, check=True)
    receipt = json.loads(done.stdout)
    assert set(receipt) >= FIELDS | {"realtime_factor"}
    assert (receipt["engaged"], receipt["weights"], receipt["seed"], receipt["steps"]) == (["fp8"], "seeded", 5, 5)
    assert receipt["realtime_factor"] == pytest.approx(receipt["steps_per_second"] * 0.08, rel=0.01)
    with wave.open(str(out)) as file:
        assert file.getparams()[:4] == (1, 2, 24_000, 5 * 1920)


def test_text_streams_the_reply_that_its_receipt_holds(capsys):
    command = ["text", "Hello", "--max-tokens", "6", "--use", "fusion,steady_graph", "--dtype", "bfloat16", *TINY]
    assert main(command) == 0
    streamed = capsys.readouterr()
    assert "skipped steady_graph: CUDA graphs need a GPU" in streamed.err
    assert "Random weights" in streamed.err
    assert main([*command, "--json"]) == 0
    receipt = json.loads(capsys.readouterr().out)
    assert set(receipt) >= FIELDS
    assert (receipt["text"] + "\n", receipt["dtype"]) == (streamed.out, "bfloat16")


def test_compare_prints_a_report_that_can_be_read_again(capsys, tmp_path):
    command = ["compare", "speech", "Hi.", "--a", "none", "--b", "fp8", "--max-frames", "3", "--budget", "3", *TINY]
    assert main([*command, "--out", "x.wav", "--report", "r.json", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["speedup"]["low"] <= report["speedup"]["ratio"] <= report["speedup"]["high"]
    assert report["fidelity"]["kl"] > 0 < report["fidelity"]["top1"]
    assert (report["a"]["engaged"], report["b"]["engaged"]) == ([], ["fp8"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.json", "x.a.wav", "x.b.wav"]
    assert main(["report", "r.json"]) == 0
    assert "| Engaged | none | fp8 |" in capsys.readouterr().out


def test_ablate_all_measures_every_combination(capsys):
    assert (
        main(
            ["ablate", "text", "Hi", "--all", "--use", "fp8,fusion,steady_graph", "--max-tokens", "3", "--json", *TINY]
        )
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (len(report["arms"]), len(report["effects"]), report["complete"]) == (8, 3, True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["speech", "", "--out", "a.wav", *TINY], "text is empty"),
        (["speech", "Hi", "--out", "a.wav", "--speaker", "bob", *TINY], "Unknown speaker 'bob'"),
        (["speech", "Hi", "--out", "nowhere/a.wav", *TINY], "Cannot write nowhere/a.wav"),
        (["speech", "Hi", "--out", "a.wav"], "could not be downloaded: 403 Forbidden."),
        (["text", "Hi", "--model", "./missing/folder"], "is not a folder"),
        (["text", "Hi", "--temperature", "-1", *TINY], "temperature"),
        (["compare", "text", "Hi", "--budget", "0", *TINY], "budget"),
        (["compare", "text", "Hi", "--max-tokens", "1", *TINY], "at least 3"),
        (["ablate", "text", "Hi", "--use", "predictor_graph", *TINY], "at least one switch"),
        (["report", "missing.json"], "cannot be read"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(capsys, tmp_path, command, cause):
    assert main(command) == 1
    printed = capsys.readouterr()
    assert cause in printed.err
    assert (printed.out, printed.err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


def test_an_unknown_switch_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["text", "Hi", "--use", "fp4"])
    assert "Unknown switch 'fp4'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["", "serve", "speech", "text", "compare", "compare speech", "ablate text", "report"]
)
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: zerostream {command}")


@pytest.mark.parametrize(
    ("chosen", "written"), [("", "Łódź → 東京"), ("cp1252", r"\u0141ód\u017a \u2192 \u6771\u4eac")]
)
def test_output_that_is_redirected_takes_any_letter(monkeypatch, chosen, written):
    monkeypatch.setenv("PYTHONIOENCODING", chosen)
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit):
        main(["--help"])
    for stream in (sys.stdout, sys.stderr):
        print("Łódź → 東京", file=stream)
        assert written in stream.buffer.getvalue().decode(chosen or "utf-8")
