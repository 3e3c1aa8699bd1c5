"""zerostream beside its peers, on the same work in the same run, with the share of the hardware's floor reached.

    python -m benchmarks.race --speech FOLDER FOLDER --speech-peer ENV/bin/python --video-peer ENV/bin/python

Each contender is a process of its own. All warm up together, and are then timed one at a time on a quiet GPU,
so the card must hold them all: about 75 GB with video, and 40 GB without. Video runs only with its peer.
A peer that is not run keeps its rows in the result, with their date.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.work import Row

RESULTS = Path(__file__).parent / "results" / "race.json"
UNITS = {"speech": "× real time", "text": "tokens/s", "video": "frames/s"}


@dataclass
class Entry:
    workload: str
    model: str
    process: subprocess.Popen[str]

    @classmethod
    def start(cls, python: str, module: str, workload: str, model: str) -> Entry:
        command = [python, "-m", "benchmarks.race", "--contend", module, workload, model]
        return cls(workload, model, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def answer(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline() or "null")

    def measure(self) -> list[Row]:
        """Its memory is what the GPU gets back when it exits, CUDA context and all."""
        print(file=self.process.stdin, flush=True)
        rows = self.answer() or []
        free = torch.cuda.mem_get_info()[0]
        self.process.communicate()
        memory = round((torch.cuda.mem_get_info()[0] - free) / 1e9, 2)
        return [{"workload": self.workload, "model": Path(self.model).name, **row, "memory_gb": memory} for row in rows]


@torch.no_grad()
def contend(module: str, workload: str, model: str) -> None:
    """One contender's side: warm up, say so, wait for the word, measure, and wait to be dismissed."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    measure = getattr(import_module(f"benchmarks.{module}"), workload)(model)
    torch.cuda.empty_cache()  # what loading and compiling left behind, which the others may need
    print("true", file=answers, flush=True)
    input()
    print(json.dumps(measure()), file=answers, flush=True)
    sys.stdin.read()


def ceilings() -> dict[str, float]:
    """What this GPU does at best, each second."""
    from triton.testing import do_bench

    source, square = torch.randn(2**28, device="cuda"), torch.randn(8192, 8192, device="cuda").bfloat16()
    target, small, one = torch.empty_like(source), square.to(torch.float8_e4m3fn), source.new_ones(1)
    jobs = {
        "bytes": (2 * source.nbytes, lambda: target.copy_(source)),
        "bf16_flops": (2 * 8192**3, lambda: square @ square),
        "fp8_flops": (
            2 * 8192**3,
            lambda: torch._scaled_mm(small, small.T, one, one, out_dtype=square.dtype, use_fast_accum=True),
        ),
    }
    return {name: amount / do_bench(job, return_mode="median") * 1e3 for name, (amount, job) in jobs.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--speech", nargs="*", default=["seeded", "seeded-1.7b"], help="its peer needs folders or hub ids"
    )
    parser.add_argument("--speech-peer", metavar="PYTHON", help="an environment with faster-qwen3-tts")
    parser.add_argument("--video-peer", metavar="PYTHON", help="an environment with flashdreams")
    parser.add_argument("--without", nargs="*", default=[], choices=list(UNITS))
    parser.add_argument("--pause", action="store_true", help="once all are warm, wait for Enter")
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--contend", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    if args.contend:
        contend(*args.contend)
        return 0

    courses = [("speech", model, args.speech_peer) for model in args.speech]
    courses += [("text", "seeded-1.7b", sys.executable)]
    courses += [("video", "seeded", args.video_peer)] if args.video_peer else []
    entries = [
        Entry.start(python, module, workload, model)
        for workload, model, peer in courses
        for python, module in ((sys.executable, "ours"), (peer, "peers"))
        if python and workload not in args.without
    ]
    ready = [entry for entry in entries if entry.answer()]
    if args.pause:
        input("All are warm. Press Enter to time them.\n")
    measured, best = [entry.measure() for entry in ready], ceilings()
    rows = [row for found in measured for row in found]
    for row in rows:
        if "work" in row:
            row["floor"] = round(1 / sum(amount / best[name] for name, amount in row["work"].items()), 1)
        share = f"{row['rate'] / row['floor']:.0%} of the floor" if "floor" in row else ""
        print("{workload:7}{model:13}{engine:54}{rate:8.1f}".format(**row), f"{UNITS[row['workload']]:12}", end="")
        print(f"first {row['first_ms'] or '-':>6} ms {row['memory_gb']:6.2f} GB  {share}")
    about = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "date": date.today().isoformat()}
    if args.out.exists():
        before, raced = (
            json.loads(args.out.read_text()),
            {row["workload"] for row in rows if row["engine"] != "zerostream"},
        )
        rows += [
            {"date": before["date"], **row}
            for row in before["rows"]
            if row["engine"] != "zerostream" and row["workload"] not in raced
        ]
    args.out.write_text(json.dumps({**about, "ceilings": best, "rows": rows}, indent=1) + "\n")
    if failed := len(entries) - sum(map(bool, measured)):
        print(f"{failed} of the contenders failed: see their errors above.", file=sys.stderr)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
