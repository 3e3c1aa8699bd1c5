"""Load against a real server over HTTP, from clients in processes of their own.

    python -m benchmarks.load [--model seeded-1.7b] [--clients 64 128 512] [--rates 20 80] [--text-clients 64]

Closed-loop clients each send a request when their last has ended. Poisson requests come at a rate, whatever the server
does, and the last row has twice the rate that it sustained. A listener plays from the first byte, with no buffer.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path(__file__).parent / "results" / "load.json"
SENTENCE = (
    "the quick brown fox jumps over a lazy dog while seven bright ships sail past green hills and old stone towers "
    "where people gather every morning to trade bread salt wool stories about distant rivers"
)
WORDS = SENTENCE.split()
FRAMES, TOKENS, BYTES_A_SECOND = 125, 256, 48_000
"""Random weights do not end by themselves, so a request is cut at what 20 words make: 10 s."""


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


@dataclass
class Outcome:
    """Times are from the start of the measurement."""

    asked: float
    status: int = 0
    answered: float | None = None
    """The first audio or token, or a refusal."""
    made: float = 0.0
    """Seconds of audio or tokens, within the measurement."""
    ran_dry: bool = False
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


async def listen(load: Load, words: str, outcome: Outcome, zero: float) -> None:
    body, dry_at = {"input": words, "response_format": "pcm", "max_frames": load.frames}, np.inf
    async for piece in post(load.port, "/v1/audio/speech", body, outcome):
        now, seconds = time.time() - zero, len(piece) / BYTES_A_SECOND
        if outcome.answered is None:
            outcome.answered = dry_at = now
        outcome.ran_dry |= now > dry_at
        outcome.made += seconds * (0 <= now < load.seconds)
        dry_at = max(dry_at, now) + seconds
        if now > load.seconds:
            return


async def read(load: Load, words: str, outcome: Outcome, zero: float) -> None:
    body = {"messages": [{"role": "user", "content": words}], "stream": True, "max_tokens": TOKENS}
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
                words = " ".join(chance.choices(WORDS, k=20)).capitalize() + "."
                await (listen if load.workload == "speech" else read)(load, words, outcome, zero)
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
        **{"workload": load.workload, "clients": load.clients, "rate": load.rate, "requests": len(outcomes)},
        "throughput": round(sum(outcome.made for outcome in outcomes) / load.seconds, 1),
        "first_ms": waits(200, 50, 95, 99),
        "underruns": sum(outcome.ran_dry for outcome in outcomes),
        "errors": sum(outcome.failed for outcome in outcomes),
        "refused": sum(outcome.status == 429 for outcome in outcomes),
        "refusal_ms": waits(429, 50, 95, 99),
        **memory(pid),
    }
    unit = "s of audio" if load.workload == "speech" else "tokens"
    rest = ", ".join(f"{key} {value}" for key, value in list(row.items())[6:] if value is not None)
    print(f"{describe(row):32}{row['throughput']:9,.0f} {unit}/s, first p50/p95/p99 {row['first_ms']} ms, {rest}")
    return row


def describe(row: dict[str, Any]) -> str:
    load = f"{row['clients']} clients" if row["clients"] else f"{row['rate']:g} requests a second"
    return f"{row['workload'].capitalize()}, {load}"


@contextmanager
def server(workload: str, args: argparse.Namespace) -> Iterator[subprocess.Popen[str]]:
    flags = ["--no-page", "--port", "0", "--models", f"{workload}={args.model}", "--use", args.use, "--path", args.path]
    with args.log.open("a") as log:
        command = [sys.executable, "-m", "zerostream", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def port_of(process: subprocess.Popen[str]) -> int:
    for line in process.stdout or ():
        if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
            return int(found[1])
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
    parser.add_argument("--use", default="fp8,fusion,steady_graph,predictor_graph", help="aoti has no part in a batch")
    parser.add_argument("--path", default="batched")
    parser.add_argument("--clients", type=int, nargs="*", default=[16, 64, 128, 256, 512])
    parser.add_argument("--rates", type=float, nargs="*", default=[20, 80])
    parser.add_argument("--text-clients", type=int, nargs="*", default=[64])
    parser.add_argument("--no-overload", action="store_true")
    parser.add_argument("--seconds", type=float, default=4, help="for each row, after its ramp")
    parser.add_argument("--frames", type=int, default=FRAMES)
    parser.add_argument("--processes", type=int, default=6)
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="for the servers' output")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args(arguments)

    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        wanted = {"speech": args.clients or args.rates, "text": args.text_clients}
        servers = {name: stack.enter_context(server(name, args)) for name in wanted if wanted[name]}
        ports = {name: port_of(process) for name, process in servers.items()}
        served = {name: asyncio.run(receipt_of(name, port)) for name, port in ports.items()}
        pool = stack.enter_context(ProcessPoolExecutor(args.processes))
        list(pool.map(time.sleep, [0.1] * args.processes))

        def add(name: str, **how: Any) -> None:
            load = Load(name, ports[name], args.seconds, frames=args.frames, **how)
            rows.append(measure(load, pool, args.processes, servers[name].pid))

        for clients in args.text_clients:
            add("text", clients=clients)
        # A ramp lasts about as long as a request, so that the measurement meets streams of every age.
        for rate in args.rates:
            add("speech", rate=rate)
        for clients in args.clients:
            add("speech", clients=clients, ramp=0.5 + clients / 150)
        if args.clients and not args.no_overload:
            sustained = max(row["throughput"] for row in rows if row["workload"] == "speech") / (args.frames * 0.08)
            add("speech", rate=round(2 * sustained), ramp=1.25 * args.seconds)
    result = {"date": date.today().isoformat(), "seconds": args.seconds, "served": served, "rows": rows}
    args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
