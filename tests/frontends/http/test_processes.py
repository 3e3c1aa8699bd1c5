"""The commands and snippets of docs/serving.md, as printed, against servers that are processes of their own."""

import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.frontends.http.running import HELLO, KEY, SHORT, Running, decoded, joined, samples_of
from tests.helpers import ROOT, eventually
from zerostream.frontends.http import listen

pytestmark = pytest.mark.slow

DOCS = (ROOT / "docs" / "serving.md").read_text("utf-8")
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", DOCS, re.DOTALL)
START, CURL, MANY = (code for language, code in BLOCKS if language == "sh")
SEEDED = re.search(r"`(--models \S+)` serves random weights", DOCS)[1]
ENVIRONMENT = {**os.environ, "ZEROSTREAM_API_KEY": KEY, "PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT)}
BARE = "import sys; sys.modules.update(gradio=None, av=None); import zerostream.__main__"


@contextmanager
def serve(block, folder, *more, python=("-m", "zerostream")):
    """Run a block's last line, on random weights and a free port."""
    command, log = shlex.split(block.splitlines()[-1].replace("--models speech,text", SEEDED)), folder / "log"
    with listen(None, 0) as listener:
        port = str(listener.getsockname()[1])
    with log.open("w") as output:
        arguments = [sys.executable, *python, *command[1:], "--port", port, *more]
        process = subprocess.Popen(arguments, cwd=folder, env=ENVIRONMENT, stdout=output, stderr=output)
    try:
        eventually(lambda: "local URL" in log.read_text() or process.poll() is not None, 500)
        assert process.poll() is None, log.read_text()
        yield Running(f"http://127.0.0.1:{port}"), process
    finally:
        process.terminate()
        try:
            process.wait(90)
        finally:
            process.kill()
            print(log.read_text())  # shown if the test fails
    assert KEY not in log.read_text()


def assert_sigterm_lets_a_stream_finish(server, process):
    with server.talk("/v1/text-to-speech/ryan/multi-stream-input?output_format=pcm_24000") as talk:
        talk.send(context_id="a", text="Hello there and ", max_frames=20, seed=1)
        messages = talk.until(lambda message: message.get("audio"))
        process.terminate()
        eventually(lambda: server.http.get("/health").status_code != 200)
        talk.send(context_id="a", text="goodbye.", flush=True, close_context=True)
        messages += talk.until(lambda message: message.get("isFinal"))
    assert len(joined(message.get("audio") for message in messages)) == 20 * 1920 * 2
    assert process.wait(90) == 0


def test_the_snippets_run_as_printed(tmp_path):
    with serve(START, tmp_path) as (server, process):
        program = "\n".join(code for language, code in BLOCKS if language == "python")
        for command, code in ((["bash", "-c"], CURL), ([sys.executable, "-c"], program)):
            here = code.replace("127.0.0.1:7860", server.url.removeprefix("http://"))
            subprocess.run([*command, here], cwd=tmp_path, env=ENVIRONMENT, check=True)
        assert httpx.get(server.url, trust_env=False).status_code == 401
        assert_sigterm_lets_a_stream_finish(server, process)
    for name in ("hello", "reply", "live"):
        samples, rate = decoded((tmp_path / f"{name}.mp3").read_bytes())
        assert len(samples) > rate / 4


def test_without_the_page_pcm_needs_neither_gradio_nor_pyav(tmp_path, solo):
    with serve(START, tmp_path, "--no-page", "--use", "fusion", python=("-c", BARE)) as (server, process):
        assert server.speak().content == solo(HELLO, use="fusion", **SHORT)
        assert_sigterm_lets_a_stream_finish(server, process)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the web server is a thread")
@pytest.mark.parametrize("ending", ["the web server dies", "the engine dies", "Ctrl-C"])
def test_neither_of_a_servers_two_processes_outlives_the_other(tmp_path, ending):
    with serve(START, tmp_path, "--no-page") as (server, process), server.endless() as response:
        (front,) = map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
        if ending == "Ctrl-C":
            for pid in (front, process.pid):
                os.kill(pid, signal.SIGINT)
        else:
            os.kill(front if "web" in ending else process.pid, signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            response.read()
        assert (process.wait(60) == 0) == (ending == "Ctrl-C")
        eventually(lambda: refused(server))
    assert ("The web server has stopped." in (tmp_path / "log").read_text()) == ("web" in ending)


def refused(server):
    try:
        server.http.get("/health")
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)


def test_two_replicas_match_solo_runs_and_outlive_the_death_of_one(tmp_path, solo):
    def replicas():
        """Those that answer."""
        found = (sample for _ in range(30) for sample in samples_of(server.http.get("/metrics").text))
        return {sample.labels["replica"] for sample in found}

    def active():
        return max(server.metric("active_streams") for _ in range(30))

    def pids():
        return list(dict.fromkeys(map(int, re.findall(r"pid=(\d+)\S* +Ready in", log.read_text()))))

    def outcome(response):
        try:
            for _ in response.iter_raw():
                if stopped:
                    return "went on"
        except httpx.TransportError as error:
            return type(error).__name__
        return "ended"

    log, stopped = tmp_path / "log", []
    with serve(MANY, tmp_path) as (server, process), ThreadPoolExecutor(8) as pool, ExitStack() as streams:
        sounds = list(pool.map(lambda seed: server.speak(seed=seed).content, range(8)))
        assert sounds == [solo(HELLO, **{**SHORT, "seed": seed}) for seed in range(8)]
        assert len(replicas()) == 2
        assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401

        with server.endless():
            assert active() == 1
        eventually(lambda: active() == 0)

        readers = [pool.submit(outcome, streams.enter_context(server.endless())) for _ in range(4)]
        os.kill(pids()[0], signal.SIGKILL)
        eventually(lambda: any(reader.done() for reader in readers))
        assert server.speak(seed=0).content == sounds[0]
        stopped.append(True)
        assert {reader.result() for reader in readers} == {"RemoteProtocolError", "went on"}
        streams.close()

        eventually(lambda: len(pids()) == 3 and len(replicas()) == 2, 300)
        assert_sigterm_lets_a_stream_finish(server, process)


def test_a_compile_holds_up_neither_other_callers_nor_sigterm(tmp_path, solo):
    def builders():
        found = (path for path in Path("/proc").glob("[0-9]*") if path.exists())
        return [
            path
            for path in found
            if b"serving.builder" in read(path / "cmdline") and (path / "cwd").resolve() == tmp_path
        ]

    def read(path):
        with suppress(OSError):
            return path.read_bytes()
        return b""

    flags = "--no-page", "--packages", str(tmp_path / "packages"), "--drain-seconds", "1"
    with serve(START, tmp_path, *flags) as (server, process), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.speak, use="aoti")
        eventually(builders)
        assert (server.speak().content, waiting.done()) == (solo(HELLO, **SHORT), False)
        process.terminate()
        assert (waiting.result().status_code, process.wait(90)) == (503, 0)
    eventually(lambda: not builders(), 10)
    assert not list((tmp_path / "packages").rglob("*.pt2"))


def test_a_package_that_another_process_built_engages(tmp_path):
    with serve(START, tmp_path, "--no-page", "--packages", str(tmp_path / "packages")) as (server, _):
        ask = {"messages": [{"content": "Hi"}], "max_tokens": 3, "use": "aoti"}
        receipt = server.http.post("/v1/chat/completions", json=ask, timeout=500).json()["receipt"]
    assert (receipt["engaged"], "compile" in receipt["setup"]) == (["aoti"], False)
