"""The soak over HTTP: bystanders call a server, first by themselves and then among every kind of troublemaker.

    python -m benchmarks.soak_http [--model seeded-1.7b] [--seconds 30]

Each reply must equal the one that its request got alone, and the bystanders must wait no longer for the trouble.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.load import free_port, port_of
from benchmarks.trouble import CHAT, SPEECH, TROUBLE

RESULTS = Path(__file__).parent / "results" / "soak_http.json"
STALLED_SECONDS = 2
"""In place of the default, which would outlast the run."""
LONGER_MS = {"p95": 25, "longest": 500}
"""How much longer the bystanders may wait among the troublemakers."""
Case = tuple[str, dict[str, Any]]


def serve(port: int, model: str) -> None:
    from zerostream.frontends import page
    from zerostream.frontends.http import Settings
    from zerostream.serving.catalogue import load_catalogue
    from zerostream.serving.runner import default_options
    from zerostream.serving.service import Service

    catalogue = load_catalogue({"speech": model, "text": model, "transcription": "seeded-tiny"})
    use = replace(default_options(), aoti=False)  # or its own warm-up would build the package that must be missing
    settings = Settings(api_key=None, stalled_seconds=STALLED_SECONDS, use=use)
    page.serve(catalogue, Service(catalogue.workloads), settings=settings, server_port=port)


@contextmanager
def server(model: str, log: Path) -> Iterator[str]:
    """It has no packages, so the first request for `aoti` starts a compile."""
    command = [sys.executable, "-u", "-m", "benchmarks.soak_http", "--serve", str(free_port()), "--model", model]
    with tempfile.TemporaryDirectory() as packages, log.open("a") as output:
        settings = {**os.environ, "ZEROSTREAM_PACKAGES": packages}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=output, text=True, env=settings) as process:
            try:
                yield f"http://127.0.0.1:{port_of(process)}"
            finally:
                process.terminate()


def cases(steps: int) -> list[Case]:
    speech = [
        (SPEECH, {"input": "Some words to say. " * count, "max_frames": steps * count, "response_format": format})
        for count in (1, 2)
        for format in ("pcm", "mp3", "opus")
    ]
    chat = [
        (CHAT, {"messages": [{"content": "Hi " * count}], "max_tokens": steps * count, "stream": True})
        for count in (1, 2, 3)
    ]
    return [(route, {**body, "seed": seed}) for seed, (route, body) in enumerate([*speech, *chat])]


def ask(client: httpx.Client, case: Case) -> tuple[object, float]:
    """The reply, and the seconds until its status, which comes with its first chunk."""
    start = time.perf_counter()
    with client.stream("POST", case[0], json=case[1]) as response:
        waited, content = time.perf_counter() - start, response.read()
    if response.status_code != 200:
        return f"refused with {response.status_code}", waited
    if case[0] == SPEECH:
        return content, waited
    events = (json.loads(line[6:]) for line in content.splitlines() if line.startswith(b"data: {"))
    return ["".join(event["choices"][0]["delta"].get("content") or "" for event in events)], waited


def connect(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=120, trust_env=False)


def make_trouble(url: str, name: str, until: float) -> Counter[str]:
    with connect(url) as client:
        answers = Counter([TROUBLE[name][0](client)])
        while time.time() + 1 < until:
            time.sleep(1)
            answers[TROUBLE[name][0](client)] += 1
    return answers


def soak(url: str, seconds: float, bystanders: int, steps: int) -> dict[str, Any]:
    mix = cases(steps)
    with connect(url) as client:
        alone = [ask(client, case)[0] for case in mix]

    def stand_by(seed: int, until: float) -> list[tuple[str, float]]:
        chance, met = random.Random(seed), []
        with connect(url) as client:
            while time.time() < until:
                reply, waited = ask(client, mix[index := chance.randrange(len(mix))])
                met.append((reply if isinstance(reply, str) else "equal" if reply == alone[index] else "wrong", waited))
        return met

    def phase() -> dict[str, Any]:
        with ThreadPoolExecutor(bystanders) as pool:
            parts = pool.map(stand_by, range(bystanders), [time.time() + seconds] * bystanders)
            replies, waits = zip(*(each for part in parts for each in part), strict=True)
        waits_ms = (1e3 * np.percentile(waits, (50, 95, 100))).round(1).tolist()
        return {"replies": dict(Counter(replies)), "wait_ms": dict(zip(("p50", *LONGER_MS), waits_ms, strict=True))}

    quiet = phase()
    with ProcessPoolExecutor(len(TROUBLE)) as apart:  # so that their work is not in the bystanders' times
        makers = {name: apart.submit(make_trouble, url, name, time.time() + seconds) for name in TROUBLE}
        troubled = phase()
        trouble = {name: dict(maker.result()) for name, maker in makers.items()}
    return {"seconds": seconds, "bystanders": bystanders, "quiet": quiet, "troubled": troubled, "trouble": trouble}


def wrong_answers(result: dict[str, Any]) -> list[str]:
    found = [f"{name}: {answer}" for name, met in result["trouble"].items() for answer in met.keys() - TROUBLE[name][1]]
    return found + [reply for part in ("quiet", "troubled") for reply in result[part]["replies"].keys() - {"equal"}]


def overruns(result: dict[str, Any]) -> dict[str, float]:
    """The ms by which each wait grew more than it may."""
    before, during = result["quiet"]["wait_ms"], result["troubled"]["wait_ms"]
    return {key: over for key, more in LONGER_MS.items() if (over := during[key] - before[key] - more) > 0}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded-1.7b", help="for speech and text; Whisper is always the tiny one")
    parser.add_argument("--seconds", type=float, default=30, help="without trouble, and then with it")
    parser.add_argument("--bystanders", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20, help="in the shortest reply")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="for the server's output")
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve, args.model)
        return 0
    with server(args.model, args.log) as url:
        result = soak(url, args.seconds, args.bystanders, args.steps)
        with connect(url) as client:
            receipt = client.post(CHAT, json={"messages": [{"content": "Hi"}], "max_tokens": 1}).json()["receipt"]
    result = {"device": receipt["device"], "date": date.today().isoformat(), "model": args.model, **result}
    print(json.dumps(result))
    args.out.write_text(json.dumps(result, indent=1) + "\n")
    return int(bool(wrong_answers(result) or overruns(result)))


if __name__ == "__main__":
    raise SystemExit(main())
