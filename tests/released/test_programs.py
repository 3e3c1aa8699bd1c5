"""Programs and files of earlier releases. Each JSON file is what its release printed; do not edit any of them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.app import serving
from tests.helpers import ROOT
from zerostream.compare import report, tables
from zerostream.core.errors import RequestError
from zerostream.core.outputs import check_suffix

HERE = Path(__file__).parent


def test_a_caller_of_worker_with_its_own_workload_engine_and_tab_prints_what_it_did():
    pytest.importorskip("gradio")
    command = [sys.executable, "-c", "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0])"]
    arguments = [HERE / "program.py.txt", HERE / "voice.safetensors"]
    settings = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True, env=settings, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout.splitlines()[-1]) == json.loads((HERE / "program.json").read_text())


@pytest.mark.slow
def test_a_caller_of_the_python_api_and_of_the_routes_prints_what_it_did():
    settings = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    ran = subprocess.run(
        [sys.executable, HERE / "program-ddff3e0.py.txt"], capture_output=True, text=True, env=settings
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout.splitlines()[-1]) == json.loads((HERE / "program-ddff3e0.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("app", ["app.py.txt", "app-ddff3e0.py.txt"])
def test_its_app_serves_all_three_workloads_with_arguments_by_position(tmp_path, app):
    gradio_client = pytest.importorskip("gradio_client")
    command = ["-c", "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", HERE / app]
    with serving(command, tmp_path, ZEROSTREAM_MODELS="speech=seeded-tiny,video=seeded-tiny,text=seeded-tiny") as url:
        client = gradio_client.Client(url, verbose=False, download_files=tmp_path)
        speech = ("Hi.", "ryan", "english", None, 3, 5, 0.5, 9, 0.9, 1.1, None, None, None, None, None, False, "fp8")
        receipts = [
            client.predict(*speech, api_name="/speech")[1],
            client.predict("A river.", None, 3, None, "taehv", 5, "fp8", api_name="/video")[1],
            client.predict("Hi.", 3, 5, 0.5, 9, 0.9, 1.1, "fp8", api_name="/text")[1],
        ]
    assert [(each["steps"], each["seed"], each["engaged"]) for each in receipts] == [(3, 5, ["fp8"])] * 3


@pytest.mark.parametrize("kind", ["comparison", "ablation"])
def test_its_reports_open_whole(kind):
    pytest.importorskip("pydantic")

    def holds(found, saved):
        if isinstance(saved, dict):
            return all(holds(found[key], value) for key, value in saved.items())
        if isinstance(saved, list):
            return len(found) == len(saved) and all(map(holds, found, saved))
        return found == saved

    opened = report.load(HERE / f"{kind}.json")
    assert holds(json.loads(opened.dumps()), json.loads((HERE / f"{kind}.json").read_text()))
    assert "seeded-tiny" in tables.markdown(opened)


@pytest.mark.parametrize(("name", "suffix"), [("report", ".json"), ("a.txt", ".json"), ("me.voice", ".safetensors")])
def test_its_commands_may_still_name_a_report_or_a_voice_as_they_like(name, suffix):
    check_suffix(Path(name), [suffix])
    with pytest.raises(RequestError, match="must be"):
        check_suffix(Path(f"{name}.wav"), [suffix])
