"""The server's side of the page's runs: who may read them, and how much is kept."""

import json
import os
import time

import pytest

from tests.helpers import eventually
from zerostream.core.errors import RunError

runs = pytest.importorskip("zerostream.frontends.page.runs")
files = pytest.importorskip("zerostream.frontends.page.files")
httpx = pytest.importorskip("httpx")
END = {"type": "end"}


def started(store):
    return store.claim(store.open().id)


def test_a_run_is_read_from_any_message_and_only_with_its_id():
    from tests.frontends.page.driving import launched
    from zerostream.workloads.text import Text

    with (
        launched({"text": Text("seeded-tiny")}, auth=("ann", "secret")) as site,
        httpx.Client(base_url=site.url) as web,
    ):
        assert web.post("zerostream/runs").status_code == 401
        web.post("login", data={"username": "ann", "password": "secret"})
        mine, theirs = (web.post("zerostream/runs").json()["id"] for _ in range(2))
        run, sent = site.app.runs.claim(mine), [{"type": "chunk", "text": f"a\n\u2028{n}"} for n in range(3)] + [END]
        assert site.app.runs.claim(mine) is None
        for message in sent:
            run.write(message)
        for first in range(6):
            lines = web.get(f"zerostream/runs/{mine}?from={first}").text.split("\n\n")[:-1]
            assert [json.loads(line.removeprefix("data: ")) for line in lines] == sent[first:]
        assert web.get(f"zerostream/runs/{mine}?from=-1").status_code == 400
        for path in (mine[:-1], f"{mine[:-1]}/file", f"{mine}/file"):
            assert web.get(f"zerostream/runs/{path}").status_code == 404
        web.post(f"zerostream/runs/{theirs}/stop")
        assert (run.stopped, site.app.runs.claim(theirs).stopped, len(mine)) == (False, True, 22)


def test_the_oldest_ended_runs_make_room_and_one_at_work_is_never_dropped(monkeypatch):
    monkeypatch.setattr(runs, "MAX_RUNS", 2)
    monkeypatch.setattr(runs, "MAX_BYTES", 1000)
    store = runs.RunLogs()
    working, *ended = (started(store) for _ in range(4))
    for run in ended:
        store.append(run, {"type": "chunk", "text": "x" * 200})
        run.write(END)
    idle = [store.open() for _ in range(10)]
    assert [run.read(0) is not None for run in ended] == [False, True, True]
    assert [store.claim(run.id) is not None for run in idle] == [False] * 8 + [True] * 2
    store.append(working, {"type": "chunk", "text": "x" * 600})
    assert [run.read(0) is not None for run in ended] == [False, False, True]
    with pytest.raises(RunError, match="no room"):
        store.append(working, {"type": "chunk", "text": "x" * 600})
    assert working.read(0)


def test_uploads_outputs_and_runs_leave_in_time_and_other_programs_files_stay(tmp_path, monkeypatch):
    from gradio_client import Client, handle_file

    from tests.frontends.page.driving import launched
    from zerostream.workloads.speech import Speech

    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "SWEEP_SECONDS", 0.05)
    foreign, left_over = tmp_path / "cache" / "other.txt", tmp_path / "cache" / files.FOLDER / "a" / "killed.wav"
    left_over.parent.mkdir(parents=True)
    for path in (foreign, left_over):
        path.write_text("Hello.")
    with launched({"speech": Speech("seeded-tiny")}) as site:
        client = Client(site.url, verbose=False, download_files=tmp_path / "downloads")
        client.predict(file=handle_file(foreign), max_frames=1, api_name="/speech")
        run = started(site.app.runs)
        run.write(END)
        time.sleep(0.2)
        assert {"other.txt", "speech.wav", "killed.wav"} <= {path.name for path in files.own_cache().rglob("*")}
        monkeypatch.setattr(files, "KEEP_SECONDS", 0.1)
        eventually(lambda: not os.listdir(files.own_cache()) and run.read(0) is None)
    assert foreign.exists()
