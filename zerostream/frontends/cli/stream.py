"""The commands that stream one request: one for each workload."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from zerostream.compare.tables import duration
from zerostream.core.events import Chunk, Delivery
from zerostream.core.progress import say
from zerostream.core.receipt import Receipt
from zerostream.core.workload import Workload
from zerostream.frontends.cli import narrate, transcribe
from zerostream.frontends.cli.files import save
from zerostream.frontends.cli.flags import Add, use_flag, workload_command
from zerostream.frontends.cli.running import prepare, results
from zerostream.serving.jobs import job_for
from zerostream.serving.runner import default_options
from zerostream.workloads.registry import WORKLOADS


def add_commands(add: Add) -> None:
    for name, spec in WORKLOADS.items():
        command = workload_command(add, name, spec.purpose)
        if name == "speech":
            narrate.add_flags(command)
        elif name == "transcription":
            transcribe.add_flags(command)
        elif spec.file:
            command.add_argument("--out", type=Path, required=True, metavar=spec.file, help="the file to write")
        command.set_defaults(run=stream)
        use_flag(command)
        command.add_argument("--json", action="store_true", help="print only the receipt, as JSON")


def stream(args: Namespace) -> None:
    if args.workload == "transcription" and (args.out or args.more):
        return transcribe.to_files(args)
    if not (ran := narrate.speak(args) if args.workload == "speech" else _run(args)):
        return
    workload, receipt = ran
    piped = args.out == narrate.PIPE
    if args.json:
        print(json.dumps(receipt.to_json()), file=sys.stderr if piped else sys.stdout)
        return
    if not piped:
        print(args.out or "", flush=True)
    say(*_describe(receipt, workload))


def _run(args: Namespace) -> tuple[Workload, Receipt]:
    workload, request = prepare(args)
    options, receipts = args.use or default_options(workload), list[Receipt]()

    def chunks() -> Iterator[Chunk]:
        job = job_for(args.workload, workload, request, options)
        for event in results(workload, job, args):
            if isinstance(event, Delivery):
                yield event.chunk
            else:
                receipts.append(event)

    if args.out:
        save(args.out, workload, chunks())
    else:
        for chunk in chunks():
            if not args.json:
                print(workload.join([chunk]), end="", flush=True)
    return workload, receipts[-1]


def _describe(receipt: Receipt, workload: Workload) -> Iterator[str]:
    speed = f"{receipt.steps_per_second:.1f} a second"
    if workload.step_seconds:
        speed += f", {receipt.steps_per_second * workload.step_seconds:.3g}x real time"
    first = "" if receipt.first_chunk_ms is None else f"; first chunk in {duration(receipt.first_chunk_ms)}"
    yield f"{receipt.steps} {workload.step_name}s ({speed}){first}; set-up {duration(receipt.setup_ms)}"
    yield f"{receipt.device}, {receipt.dtype}, {receipt.weights} weights, seed {receipt.seed}"
    yield f"stop: {receipt.stop_reason}"
    yield f"engaged: {', '.join(receipt.engaged) or 'none'}"
    yield from (f"skipped {name}: {reason}" for name, reason in receipt.skipped.items())
    yield from receipt.notes
