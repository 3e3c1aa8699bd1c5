"""Chat with real prompts' sizes, against any OpenAI-style servers, one after another.

    python -m benchmarks.chat [--models seeded-1.7b seeded-8b] [--folders DIR] [--server LABEL=COMMAND_OR_URL ...]

A command is started with {model} and {port} filled in. A URL ends in /v1, and its server is used as it is. With
--folders, a seeded model is written there as a Qwen3 checkpoint, so that another server can read the same weights.
Each client sends a request when its last has ended. A word is about a token, and the rows give the server's own count.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.load import WORDS, free_port

RESULTS = Path(__file__).parent / "results" / "chat.json"
SERVE = f"{shlex.quote(sys.executable)} -m zerostream serve --no-page --port {{port}} --models text={{model}}"
OURS = [
    f"zerostream={SERVE} --use fp8,fusion,steady_graph",
    f"zerostream with fp8_activations={SERVE} --use fp8,fusion,steady_graph,fp8_activations",
]


@dataclass(frozen=True)
class Scene:
    label: str
    clients: int
    fresh: int
    """Words that are new in each request."""
    out: int
    shared: int = 0
    """Words of the system prompt."""


SCENES = {
    "alone": Scene("One client, 20 words in, 256 out", 1, 20, 256),
    "first": Scene("One client, 3,000 fresh tokens in, 1 out", 1, 3000, 1),
    "short": Scene("64 clients, 20 words in, 256 out", 64, 20, 256),
    "fresh": Scene("64 clients, 1,000 fresh tokens in, 256 out", 64, 1000, 256),
    "shared": Scene("64 clients, one system prompt of 2,000, 48 out", 64, 20, 48, 2000),
}


@dataclass
class Reply:
    """Times are from the start of the measurement."""

    asked: float
    pieces: list[float] = field(default_factory=list)
    usage: dict[str, Any] | None = None
    """None if it failed."""

    def tokens_within(self, seconds: float) -> float:
        """A piece may hold several tokens, so each is taken to have an equal share."""
        inside = sum(0 <= at < seconds for at in self.pieces)
        return self.usage["completion_tokens"] * inside / len(self.pieces) if self.usage and inside else 0


async def ask(client: httpx.AsyncClient, model: str, scene: Scene, zero: float) -> Reply:
    turns = (
        ("system", random.Random(0).choices(WORDS, k=scene.shared)),
        ("user", random.choices(WORDS, k=scene.fresh)),
    )
    messages = [{"role": role, "content": " ".join(words)} for role, words in turns if words]
    body = {"model": model, "messages": messages, "max_tokens": scene.out, "temperature": 0.7, "top_p": 0.9}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = Reply(time.time() - zero)
    with suppress(httpx.HTTPError):
        async with client.stream("POST", "chat/completions", json=body) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    said = json.loads(line[6:])
                    reply.usage = said.get("usage") or reply.usage
                    if any(choice["delta"].get("content") for choice in said.get("choices", ())):
                        reply.pieces.append(time.time() - zero)
    return reply


def connection(url: str) -> dict[str, Any]:
    key = os.environ.get("BENCHMARK_API_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return {"base_url": url, "headers": headers, "timeout": 120, "trust_env": False}


def run_clients(url: str, model: str, scene: Scene, starts: list[float], zero: float, seconds: float) -> list[Reply]:
    replies = []

    async def client(http: httpx.AsyncClient, start: float) -> None:
        await asyncio.sleep(zero + start - time.time())
        while True:
            replies.append(await ask(http, model, scene, zero))
            if time.time() > zero + seconds:
                return

    async def all_clients() -> None:
        async with httpx.AsyncClient(**connection(url)) as http:
            await asyncio.gather(*(client(http, start) for start in starts))

    asyncio.run(all_clients())
    return replies


def measure(url: str, model: str, scene: Scene, pool: ProcessPoolExecutor, args: argparse.Namespace) -> dict[str, Any]:
    """Clients start evenly over the ramp, so that the measurement meets replies of every age."""
    ramp = args.ramp if scene.clients > 1 else 0.5
    starts, zero = np.linspace(-ramp, 0, scene.clients, endpoint=False).tolist(), time.time() + 0.2 + ramp
    shares = filter(None, (starts[index :: args.processes] for index in range(args.processes)))
    parts = [pool.submit(run_clients, url, model, scene, share, zero, args.seconds) for share in shares]
    replies = [reply for part in parts for reply in part.result()]
    waits = [1e3 * (each.pieces[0] - each.asked) for each in replies if each.pieces and each.asked >= 0]
    return {
        "scene": scene.label,
        "tokens_per_second": round(sum(each.tokens_within(args.seconds) for each in replies) / args.seconds, 1),
        "first_ms": np.percentile(waits, (50, 95)).round(1).tolist() if waits else None,
        "prompt_tokens": max((each.usage["prompt_tokens"] for each in replies if each.usage), default=None),
        "requests": len(replies),
        "errors": sum(each.usage is None for each in replies),
    }


@contextmanager
def serving(target: str, model: str, log: Path) -> Iterator[str]:
    """The URL of a server that is ready."""
    if target.startswith(("http://", "https://")):
        yield target
        return
    root = f"http://127.0.0.1:{(port := free_port())}"
    command = [word.replace("{port}", str(port)).replace("{model}", model) for word in shlex.split(target)]
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not _healthy(root):
                if process.poll() is not None:
                    raise SystemExit("The server did not start: run again with --log FILE to see why.")
                time.sleep(0.2)
            yield f"{root}/v1"
        finally:
            process.terminate()


def _healthy(root: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{root}/health", trust_env=False).is_success
    return False


def located(model: str, folders: Path | None) -> str:
    if folders is None or not model.startswith("seeded"):
        return model
    if not (folders / model / "config.json").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.chat_folder", model, folders / model], check=True)
    return str(folders / model)


def device() -> str:
    with suppress(FileNotFoundError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    return "cpu"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["seeded-1.7b", "seeded-8b"])
    parser.add_argument("--folders", type=Path)
    parser.add_argument("--server", action="append", default=[], metavar="LABEL=TARGET", help="besides ours")
    parser.add_argument("--only", action="store_true", help="leave ours out")
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--seconds", type=float, default=15, help="for each row, after its ramp")
    parser.add_argument("--ramp", type=float, default=4)
    parser.add_argument("--no-warm-up", action="store_true", help="for a server that compiles before it is ready")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="for the servers' output")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args(arguments)

    result: dict[str, Any] = {"date": date.today().isoformat(), "device": device(), "seconds": args.seconds, "rows": []}
    servers = [each.split("=", 1) for each in (args.server if args.only else OURS + args.server)]
    with ProcessPoolExecutor(args.processes) as pool:
        list(pool.map(time.sleep, [0.1] * args.processes))
        for model in args.models:
            for label, target in servers:
                with (
                    serving(target, located(model, args.folders), args.log) as url,
                    httpx.Client(**connection(url)) as http,
                ):
                    served = http.get("models").raise_for_status().json()["data"][0]["id"]
                    if not args.no_warm_up:  # vLLM's first batch compiles for seconds
                        measure(url, served, SCENES[args.scenes[-1]], pool, args)
                    for name in args.scenes:
                        row = {"server": label, "model": model, **measure(url, served, SCENES[name], pool, args)}
                        print(*row.values(), sep=" | ", flush=True)
                        result["rows"].append(row)
                        args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
