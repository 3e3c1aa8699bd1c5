"""The project as a package, away from the checkout."""

import base64
import json
import os
import shutil
import subprocess
import sys
import tomllib
from urllib.request import urlopen

import pytest
from packaging.requirements import Requirement

from tests.app import serving
from tests.helpers import ROOT

pytest.importorskip("gradio")

PROGRAM = """
import json, zerostream
stream = zerostream.load("text", "seeded-tiny").stream("Hi", use="fp8", max_tokens=3)
list(stream)
print(json.dumps([*zerostream.__path__, stream.receipt.engaged]))
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_python_api_the_page_the_routes_and_a_call(source, tmp_path):
    from tests.calls import spoken
    from tests.frontends.http.running import Running

    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        pip("install", *tmp_path.glob("*.whl"), "--target", tmp_path / "site")
    elif shutil.which("git") and (ROOT / ".git").exists():
        pip("install", f"git+{ROOT.as_uri()}", "--target", tmp_path / "site")
    else:
        pytest.skip("needs a git checkout")
    script, site = tmp_path / "site" / "bin" / "zerostream", {"PYTHONPATH": str(tmp_path / "site")}

    command = [sys.executable, "-c", PROGRAM]
    printed = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, **site}, stdout=subprocess.PIPE, check=True
    ).stdout
    assert json.loads(printed) == [str(tmp_path / "site" / "zerostream"), ["fp8"]]
    models = "speech=seeded-tiny,text=seeded-tiny,transcription=seeded-tiny"
    with serving([script, "serve", "--models", models], tmp_path, cwd=tmp_path, **site) as url:
        page = urlopen(f"{url}/config").read().decode()
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
        reply = json.load(urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()))
        with Running(url).talk("/v1/realtime") as talk:
            talk.send(type="session.update", session={"max_output_tokens": 3, "max_frames": 2})
            talk.send(type="input_audio_buffer.append", audio=base64.b64encode(spoken(0.5, "name", 1)).decode())
            events = talk.until(lambda event: event["type"] in ("response.done", "error"))
    assert "response.output_audio.delta" in [event["type"] for event in events]
    assert "zs-talk" in page
    assert reply["usage"]["completion_tokens"] == 3
    assert "zs-live" in page
    assert "Recorded, not live" in page


def test_the_spaces_requirements_are_the_packages_less_what_the_platform_adds():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    ranges, pinned = ({each.name: each.specifier for each in map(Requirement, lines)} for lines in (wanted, listed))
    (torch,) = pinned.pop("torch")
    assert torch.version in ranges.pop("torch")
    assert pinned == {
        name: versions for name, versions in ranges.items() if name not in ("gradio", "spaces", "pydantic")
    }
    (gradio,) = (line for line in wanted if line.startswith("gradio"))
    assert f"\nsdk_version: {gradio.partition('==')[2]}\n" in (ROOT / "README.md").read_text()
