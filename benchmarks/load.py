"""Load against a real server over HTTP, from clients in processes of their own.

    python -m benchmarks.load [--model seeded-1.7b] [--rows pcm:64 mp3:128 seeded:64 pcm:80/s text:64 overload]

The server has its default settings, page and all, and a request gives only its text, length and format. Closed-loop
clients each send a request when their last has ended. Poisson requests come at a rate, whatever the server does, and
`overload` has twice the rate that it sustained. A listener plays from the first sound, with no buffer.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.playtime import FORMATS, playtime

RESULTS = Path(__file__).parent / "results" / "load.json"
NO_PROXY = urllib.request.ProxyHandler({})
SENTENCE = (
    "the quick brown fox jumps over a lazy dog while seven bright ships sail past green hills and old stone towers "
    "where people gather every morning to trade bread salt wool stories about distant rivers"
)
WORDS = SENTENCE.split()
FRAMES, TOKENS = 125, 256
"""Random weights do not end by themselves, so a request is cut at what its words make. 20 make these 10 s."""
SPREAD = 0.7
"""Utterances are up to this much shorter or longer: 3 to 17 s."""
ROWS = "text:64 pcm:64 seeded:64 pcm:128 mp3:128 opus:128 aac:128 flac:128 wav:128 pcm:512 overload"


@dataclass(frozen=True)
class Load:
    workload: str
    port: int
    seconds: float
    clients: int = 0
    rate: float = 0
    frames: int = FRAMES
    ramp: float = 1
    """Seconds before the measurement, over which closed-loop clients start."""
    format: str | None = None
    seeded: bool = False


@dataclass
class Outcome:
    """Times are from the start of the measurement."""

    asked: float
    status: int = 0
    answered: float | None = None
    """The first audio or token, or a refusal."""
    made: float = 0.0
    """Seconds of audio or tokens, within the measurement."""
    dry: list[tuple[float, float]] = field(default_factory=list)
    """Where in its sound the listener ran dry, and for how long."""
    failed: bool = False
    receipt: dict[str, Any] = field(default_factory=dict)


async def post(port: int, route: str, body: dict[str, Any], outcome: Outcome) -> AsyncIterator[bytes]:
    """The pieces of a reply, over a new connection. A library's client would saturate long before the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
    try:
        sent = json.dumps(body)
        head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(sent)}\r\n\r\n{sent}".encode())
        outcome.status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
        while outcome.status == 200 and (size := int(await reader.readuntil(b"\r\n"), 16)):
            yield (await reader.readexactly(size + 2))[:-2]
    finally:
        writer.close()


def sentence(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words)).capitalize() + "."


async def listen(load: Load, chance: random.Random, outcome: Outcome, zero: float) -> None:
    frames = max(1, round(load.frames * chance.uniform(1 - SPREAD, 1 + SPREAD)))
    body = {
        "input": sentence(chance, max(1, frames * 20 // FRAMES)),
        "response_format": load.format,
        "max_frames": frames,
    }
    body |= {"seed": chance.randrange(2**31)} if load.seeded else {}
    held, heard, dry_at = playtime(load.format or "pcm"), 0.0, np.inf
    async for piece in post(load.port, "/v1/audio/speech", body, outcome):
        now, seconds = time.time() - zero, held(piece) - heard
        if not seconds:  # a header is no sound
            continue
        if outcome.answered is None:
            outcome.answered = dry_at = now
        if now > dry_at:
            outcome.dry.append((round(heard, 2), round(now - dry_at, 3)))
        outcome.made += seconds * (0 <= now < load.seconds)
        heard, dry_at = heard + seconds, max(dry_at, now) + seconds
        if now > load.seconds:
            return


async def read(load: Load, chance: random.Random, outcome: Outcome, zero: float) -> None:
    body = {"messages": [{"role": "user", "content": sentence(chance, 20)}], "stream": True, "max_tokens": TOKENS}
    async for piece in post(load.port, "/v1/chat/completions", body, outcome):
        now = time.time() - zero
        if outcome.answered is None:
            outcome.answered = now
        if b'"receipt"' in piece:  # pieces hold any number of tokens, so a reply's are spread evenly over its time
            outcome.receipt = json.loads(piece.removeprefix(b"data: "))["receipt"]
            inside = max(0, min(now, load.seconds) - max(outcome.asked, 0))
            outcome.made = outcome.receipt["steps"] * inside / (now - outcome.asked)
    outcome.failed = outcome.status == 200 and not outcome.receipt


async def generate(load: Load, share: int, shares: int, zero: float) -> list[Outcome]:
    chance, outcomes = random.Random(share), list[Outcome]()

    async def ask(at: float) -> Outcome:
        await asyncio.sleep(zero + at - time.time())
        outcomes.append(outcome := Outcome(at))
        try:
            async with asyncio.timeout(load.ramp + load.seconds + 30):
                await (listen if load.workload == "speech" else read)(load, chance, outcome, zero)
        except (OSError, EOFError, ValueError):
            outcome.failed = True
        if outcome.status == 429:
            outcome.answered = time.time() - zero
        outcome.failed |= outcome.status not in (200, 429) or outcome.answered is None
        return outcome

    async def client(at: float) -> None:
        while at < load.seconds:
            outcome = await ask(at)
            at = time.time() - zero + (0 if outcome.status == 200 else 0.1)

    work = [client(load.ramp * (index / load.clients - 1)) for index in range(share, load.clients, shares)]
    at, arrivals = -load.ramp, []
    while load.rate and (at := at + chance.expovariate(load.rate / shares)) < load.seconds:
        arrivals.append(ask(at))
    await asyncio.gather(*work, *arrivals)
    return outcomes


def run_share(load: Load, share: int, shares: int, zero: float) -> list[Outcome]:
    gc.collect()
    gc.disable()  # a client's own pause would count as the server's
    return asyncio.run(generate(load, share, shares, zero))


def memory(pid: int) -> dict[str, float | None]:
    """The server's, in GB, where the system tells."""
    status, query = Path(f"/proc/{pid}/status"), ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv"]
    try:
        on_gpu = re.search(rf"^{pid}, (\d+) MiB", subprocess.run(query, capture_output=True, text=True).stdout, re.M)
    except FileNotFoundError:
        on_gpu = None
    on_host = re.search(r"VmRSS:\s*(\d+)", status.read_text()) if status.exists() else None
    return {
        "gpu_gb": on_gpu and round(int(on_gpu[1]) * 2**20 / 1e9, 1),
        "host_gb": on_host and round(int(on_host[1]) * 1024 / 1e9, 1),
    }


def measure(load: Load, pool: ProcessPoolExecutor, shares: int, pid: int) -> dict[str, Any]:
    zero = time.time() + 0.2 + load.ramp
    parts = [pool.submit(run_share, load, share, shares, zero) for share in range(shares)]
    outcomes = [outcome for part in parts for outcome in part.result()]

    def waits(status: int, *percentiles: int) -> list[float] | None:
        taken = [o.answered - o.asked for o in outcomes if o.status == status and o.asked >= 0 and o.answered]
        return [round(1e3 * value, 1) for value in np.percentile(taken, percentiles).tolist()] if taken else None

    row = {
        **{"workload": load.workload, "format": load.format, "seeded": load.seeded},
        **{"clients": load.clients, "rate": load.rate, "requests": len(outcomes)},
        "throughput": round(sum(outcome.made for outcome in outcomes) / load.seconds, 1),
        "first_ms": waits(200, 50, 95, 99),
        "underruns": sum(bool(outcome.dry) for outcome in outcomes),
        "longest_gaps": sorted((gap for outcome in outcomes for gap in outcome.dry), key=lambda gap: -gap[1])[:5],
        "errors": sum(outcome.failed for outcome in outcomes),
        "refused": sum(outcome.status == 429 for outcome in outcomes),
        "refusal_ms": waits(429, 50, 95, 99),
        **memory(pid),
    }
    unit = "s of audio" if load.workload == "speech" else "tokens"
    rest = ", ".join(f"{key} {value}" for key, value in list(row.items())[8:] if value not in (None, []))
    print(f"{describe(row):40}{row['throughput']:9,.0f} {unit}/s, first p50/p95/p99 {row['first_ms']} ms, {rest}")
    return row


def describe(row: dict[str, Any]) -> str:
    load = f"{row['clients']} clients" if row["clients"] else f"{row['rate']:g} requests a second"
    what = f"Speech as {row['format']}" if row["format"] else "Text"
    return f"{what}{' with a seed' * row['seeded']}, {load}"


@contextmanager
def server(workload: str, args: argparse.Namespace) -> Iterator[subprocess.Popen[str]]:
    flags = ["--port", str(free_port()), "--models", f"{workload}={args.model}", *shlex.split(args.flags)]
    with args.log.open("a") as log:
        command = [sys.executable, "-u", "-m", "zerostream", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def free_port() -> int:
    """Gradio cannot be given port 0."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def port_of(process: subprocess.Popen[str]) -> int:
    for line in process.stdout or ():
        if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
            while process.poll() is None:
                with suppress(OSError), urllib.request.build_opener(NO_PROXY).open(f"{found[0]}/health"):
                    return int(found[1])
                time.sleep(0.2)
    raise SystemExit("The server did not start: run again with --log FILE to see why.")


async def receipt_of(workload: str, port: int) -> dict[str, Any]:
    """What the server says that it runs on, and which switches engage."""
    route, body = (
        "/v1/audio/speech",
        {"input": "Hi.", "response_format": "pcm", "stream_format": "sse", "max_frames": 3},
    )
    if workload == "text":
        route, body = (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi."}], "stream": True, "max_tokens": 3},
        )
    (piece,) = [piece async for piece in post(port, route, body, Outcome(0)) if b'"receipt"' in piece]
    receipt = json.loads(piece.removeprefix(b"data: "))["receipt"]
    return {key: receipt[key] for key in ("device", "model", "weights", "kernel_path", "engaged", "skipped")}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="seeded-1.7b")
    kinds = f"KIND:CLIENTS, KIND:RATE/s or overload. A kind is text, seeded (pcm with a seed), {', '.join(FORMATS)}"
    parser.add_argument("--rows", nargs="+", default=ROWS.split(), help=kinds)
    parser.add_argument("--flags", default="", help="for the servers, as in --flags=--no-page")
    parser.add_argument("--seconds", type=float, default=15, help="for each row, after its ramp")
    parser.add_argument("--frames", type=int, default=FRAMES, help="in the average utterance")
    parser.add_argument("--processes", type=int, default=6)
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="for the servers' output")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args(arguments)

    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        wanted = {"text" if row.startswith("text") else "speech" for row in args.rows}
        servers = {name: stack.enter_context(server(name, args)) for name in sorted(wanted)}
        ports = {name: port_of(process) for name, process in servers.items()}
        served = {name: asyncio.run(receipt_of(name, port)) for name, port in ports.items()}
        pool = stack.enter_context(ProcessPoolExecutor(args.processes))
        list(pool.map(time.sleep, [0.1] * args.processes))

        for kind, _, amount in (row.partition(":") for row in args.rows):
            name, format = ("text", None) if kind == "text" else ("speech", kind if kind in FORMATS else "pcm")
            how: dict[str, Any]
            if kind == "overload":
                sustained = max(row["throughput"] for row in rows if row["format"]) / (args.frames * 0.08)
                how = {"rate": round(2 * sustained), "ramp": min(4, args.seconds)}
            elif amount.endswith("/s"):
                how = {"rate": float(amount.removesuffix("/s"))}
            else:  # a ramp lasts about as long as a request, so that the measurement meets streams of every age
                how = {"clients": int(amount), "ramp": 0.5 + int(amount) / 150}
            load = Load(
                name, ports[name], args.seconds, frames=args.frames, format=format, seeded=kind == "seeded", **how
            )
            rows.append(measure(load, pool, args.processes, servers[name].pid))
    result = {
        "date": date.today().isoformat(),
        "seconds": args.seconds,
        "flags": args.flags,
        "served": served,
        "rows": rows,
    }
    args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
