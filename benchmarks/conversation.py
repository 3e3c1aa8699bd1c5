"""Calls against a real server over `/v1/realtime`, from clients in processes of their own.

    python -m benchmarks.conversation [--rows all:1 none:1 all:256]

Each caller sends real speech at its own pace, in pieces of 40 ms, and takes a turn every 12 s. The system prompt has
about 2,000 tokens, and the history grows. An answer has 40 tokens and 8 s of sound, and one in ten is interrupted.
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import gc
import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from benchmarks.load import free_port, port_of, sentence
from zerostream.media.recordings import read_recording
from zerostream.weights import seeded

RESULTS = Path(__file__).parent / "results" / "conversation.json"
SPEECH = Path(__file__).parents[1] / "tests" / "fixtures" / "austen.flac"
MODELS = "transcription=seeded-turbo,text=seeded-1.7b,speech=seeded-1.7b"
BATCHED = "fp8,fusion,steady_graph,predictor_graph"
RATE, PIECE, TURN_SECONDS, INTERRUPTED = 24_000, 960, 12, 0.1
Measures = dict[str, list[Any]]


@dataclass(frozen=True)
class CallLoad:
    port: int
    use: str
    calls: int
    seconds: float
    prompt_tokens: int
    frames: int


def turn_pieces() -> list[str]:
    """The events of 3.6 s of speech, which make 16 tokens with its prefix. Its last piece ends with its last sound."""
    samples = read_recording(SPEECH, RATE, 60)
    end = np.flatnonzero(np.abs(samples) > 0.02)[-1]
    return [_append(samples[start : start + PIECE]) for start in range(end - 90 * PIECE, end, PIECE)]


def _append(samples: Any) -> str:
    audio = base64.b64encode((samples * 32767).astype("<i2").tobytes()).decode()
    return json.dumps({"type": "input_audio_buffer.append", "audio": audio})


def session(load: CallLoad) -> dict[str, Any]:
    chance, prompt = random.Random(0), ""
    while len(seeded.encode(prompt, 1000)) < load.prompt_tokens:
        prompt += sentence(chance, 20) + " "
    audio = {"input": {"turn_detection": {"type": "server_vad", "silence_duration_ms": 200}}}
    return {"instructions": prompt, "audio": audio, "max_output_tokens": 40, "max_frames": load.frames, "use": load.use}


class Caller:
    """Times count from `zero`, after one turn's length in which the calls begin."""

    def __init__(self, load: CallLoad, zero: float, found: Measures) -> None:
        self.load, self.zero, self.found = load, zero, found
        self.spoke = self.decided = self.interrupted = self.sounded = self.dry_at = self.heard = 0.0

    def note(self, name: str, value: Any) -> None:
        if time.time() >= self.zero or name in ("errors", "dry"):
            self.found[name].append(value)

    async def call(self, number: int, settings: str, speech: list[str]) -> None:
        chance, quiet = random.Random(number), _append(np.random.default_rng(0).normal(0, 1e-3, PIECE))
        at = self.zero - TURN_SECONDS * (1 - number / self.load.calls)
        await asyncio.sleep(at - time.time())
        address = f"ws://127.0.0.1:{self.load.port}/v1/realtime?intent=conversation"
        try:
            async with connect(address, proxy=None, compression=None, ping_interval=None) as socket:
                await socket.send(settings)
                listening, at = asyncio.create_task(self.listen(socket)), time.time()
                while at < self.zero + self.load.seconds:
                    # One who interrupts does so half a second into the answer, and that is an extra turn.
                    rest = 20 if chance.random() < INTERRUPTED else TURN_SECONDS * RATE // PIECE - len(speech)
                    for index, piece in enumerate([*speech, *[quiet] * rest], 1):
                        await asyncio.sleep((at := at + PIECE / RATE) - time.time())
                        await socket.send(piece)
                        self.spoke = at if index == len(speech) else self.spoke
                        if at > self.zero + self.load.seconds:
                            break
                listening.cancel()
        except (OSError, WebSocketException) as error:
            self.note("errors", type(error).__name__)

    async def listen(self, socket: Any) -> None:
        async for message in socket:
            now, event = time.time(), json.loads(message)
            match event["type"]:
                case "input_audio_buffer.speech_started":
                    self.interrupted = now if now < self.dry_at else 0
                    self.dry_at = 0
                case "input_audio_buffer.speech_stopped":
                    if self.interrupted:
                        self.note("after_interruption", max(0, self.sounded - self.interrupted))
                    self.decided, self.interrupted = now, 0
                case "response.output_audio.delta":
                    if self.decided and now > self.spoke > now - TURN_SECONDS + 4:  # or it cut in at a breath
                        self.note("from_speech", now - self.spoke)
                    if self.decided:
                        self.note("from_decision", now - self.decided)
                    elif now > self.dry_at > 0:
                        self.note("dry", (round(self.heard, 2), round(now - self.dry_at, 3)))
                    seconds = len(event["delta"]) * 3 / 8 / RATE
                    self.heard = seconds + (0 if self.decided else self.heard)
                    self.decided, self.sounded, self.dry_at = 0, now, max(self.dry_at, now) + seconds
                case "response.done" if event["response"]["status"] == "failed":
                    self.note("errors", event["response"]["status_details"]["error"]["message"])
                case "response.done" if "speech" in (receipt := event["response"]["receipt"])["receipts"]:
                    self.note("receipts", receipt)
                case "error":
                    self.note("errors", event["error"]["code"])


def run_share(load: CallLoad, share: int, shares: int, zero: float) -> Measures:
    async def calls() -> None:
        numbers = range(share, load.calls, shares)
        await asyncio.gather(*(Caller(load, zero, found).call(number, settings, speech) for number in numbers))

    found: Measures = defaultdict(list)
    settings, speech = json.dumps({"type": "session.update", "session": session(load)}), turn_pieces()
    gc.disable()  # a client's own pause would count as the server's
    asyncio.run(calls())
    gc.enable()
    return found


def measure(load: CallLoad, pool: ProcessPoolExecutor, shares: int) -> dict[str, Any]:
    zero, found = time.time() + 1 + TURN_SECONDS, defaultdict[str, list[Any]](list)
    for part in [pool.submit(run_share, load, share, shares, zero) for share in range(shares)]:
        for name, values in part.result().items():
            found[name] += values

    def ms(values: list[float]) -> list[float] | None:
        return (1e3 * np.percentile(values, (50, 95))).round(1).tolist() if values else None

    row: dict[str, Any] = {"use": load.use, "calls": load.calls, "turns": len(found["from_decision"])}
    row |= {f"{name}_ms": ms(found[name]) for name in ("from_decision", "from_speech", "after_interruption")}
    for stage in ("transcription_ms", "first_token_ms", "first_sound_ms"):
        row[stage] = ms([each[stage] / 1e3 for each in found["receipts"] if each[stage] is not None])
    last = found["receipts"][-1] if found["receipts"] else None
    row |= {"ran_dry": len(found["dry"]), "errors": sorted(set(found["errors"])), "engaged": last and last["engaged"]}
    row["longest_gaps"] = sorted(found["dry"], key=lambda gap: -gap[1])[:5]  # where in its answer, and for how long
    row["device"] = last and last["receipts"]["speech"]["device"]
    print(json.dumps(row), flush=True)
    return row


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--rows", nargs="+", default=["all:1", "none:1", "all:256"], help="SWITCHES:CALLS")
    parser.add_argument("--seconds", type=float, default=36, help="for each row, after 12 in which its calls begin")
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--frames", type=int, default=100, help="in an answer")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--port", type=int, help="of a server that is running already, on loopback and with no key")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="for the server's output")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args(arguments)
    usual = CallLoad(args.port, "", 0, args.seconds, args.prompt_tokens, args.frames)
    loads = [replace(usual, use=use, calls=int(calls)) for use, _, calls in (row.rpartition(":") for row in args.rows)]
    flags = ["--port", str(free_port()), "--models", args.models, "--max-calls", str(max(each.calls for each in loads))]
    flags += ["--use", loads[0].use.replace("all", BATCHED)]  # which it warms. The batched path has no use for aoti
    with args.log.open("a") as log, ProcessPoolExecutor(args.processes) as pool:
        command = [sys.executable, "-u", "-m", "zerostream", "serve", *flags]
        server = None if args.port else subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        try:
            port = port_of(server) if server else args.port
            rows = [measure(replace(load, port=port), pool, args.processes) for load in loads]
        finally:
            if server:
                server.kill()
    result = {"date": date.today().isoformat(), "models": args.models, "seconds": args.seconds, "rows": rows}
    args.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
