"""What each command does. Results go to standard output; progress goes to standard error."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from zerostream.compare import Ablate, Ablation, Compare, Comparison, Outputs, report
from zerostream.compare.budget import DEFAULT_SECONDS
from zerostream.compare.jobs import ALL, applicable
from zerostream.compare.tables import duration, markdown
from zerostream.core.errors import RequestError
from zerostream.core.events import Delivery, Status
from zerostream.core.progress import say
from zerostream.core.receipt import Receipt
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.frontends.cli.arguments import EXHAUSTIVE_SECONDS
from zerostream.serving.catalogue import load_catalogue, served_models
from zerostream.serving.jobs import Job, Stream
from zerostream.serving.packages import open_store, publish
from zerostream.serving.precompile import precompile
from zerostream.serving.runner import default_options
from zerostream.serving.service import Worker
from zerostream.weights.checkpoints import read_json
from zerostream.weights.hub import Source
from zerostream.weights.seeded import SEEDED_MODELS
from zerostream.workloads.registry import WORKLOADS


def stream(args: Namespace) -> None:
    workload, request = _prepare(args)
    chunks = []
    for event in _events(workload, Stream(args.workload, request, args.use or default_options(workload)), args):
        if isinstance(event, Delivery):
            chunks.append(event.chunk)
            if not (args.out or args.json):
                print(workload.join([event.chunk]), end="", flush=True)
        else:
            receipt: Receipt = event
    if args.out:
        _write(args.out, workload.join(chunks))
    if args.json:
        print(json.dumps(receipt.to_json()))
    else:
        print(args.out or "", flush=True)
        say(*_describe(receipt, workload))


def compare(args: Namespace) -> None:
    workload, request = _prepare(args)
    budget = DEFAULT_SECONDS if args.budget is None else args.budget
    job = Compare(args.workload, request, args.a, args.b, budget, getattr(args, "intelligibility", False))
    for event in _events(workload, job, args):
        if not isinstance(event, Outputs):
            _publish(event, args)
        elif args.out:
            _write(args.out.with_suffix(f".a{args.out.suffix}"), event.a)
            _write(args.out.with_suffix(f".b{args.out.suffix}"), event.b)


def ablate(args: Namespace) -> None:
    workload, request = _prepare(args)
    usual = EXHAUSTIVE_SECONDS if args.all else DEFAULT_SECONDS
    switches = applicable(args.use or ALL, workload)
    job = Ablate(args.workload, request, switches, args.all, usual if args.budget is None else args.budget)
    *_, final = _events(workload, job, args)
    _publish(final, args)


def show_report(args: Namespace) -> None:
    print(markdown(report.load(args.file)), end="")


def serve(args: Namespace) -> None:
    from zerostream.frontends import page

    catalogue = load_catalogue(_models(args))
    worker = Worker(catalogue.workloads, args.dtype, open_store(args.packages))
    presets = page.Presets(args.use, args.seed, args.temperature)
    page.launch(catalogue, lambda job: page.relay(worker, job), presets, server_name=args.host, server_port=args.port)


def compile_packages(args: Namespace) -> int:
    store = open_store(args.packages)
    worker = Worker(load_catalogue(_models(args)).workloads, args.dtype, store)
    if not precompile(worker.workloads, worker.run, args.use):
        return 1
    print(publish(store, args.publish) if args.publish else store.folder)
    return 0


def _models(args: Namespace) -> dict[str, str | None]:
    shared = dict.fromkeys(_tabs_for(args.model), args.model)
    return {name: model or shared.get(name) for name, model in served_models(args.models).items()}


def _tabs_for(model: str | None) -> list[str]:
    if model is None or model in SEEDED_MODELS:
        return list(WORKLOADS)
    config = read_json(Source.parse(model, {}).fetch(["config.json"]) / "config.json")
    return ["speech" if config.get("model_type") == "qwen3_tts" else "text"]


def _prepare(args: Namespace) -> tuple[Workload, Request]:
    """Check everything that can be checked before the weights are read."""
    for path in (args.out, getattr(args, "report", None)):
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise RequestError(f"Cannot write {path}: it is a folder, or its folder is missing or read-only.")
    spec = WORKLOADS[args.workload]
    workload = type(spec).create(spec.default_model if args.model is None else args.model)
    return workload, spec.request(workload, args)


def _events(workload: Workload, job: Job, args: Namespace) -> Iterator[Any]:
    """The job's results. Its progress is printed, each line once."""
    workload.load()
    said = set()
    with closing(Worker({job.workload: workload}, args.dtype, open_store()).run(job)) as events:
        for event in events:
            if not isinstance(event, Status):
                yield event
            elif event.message not in said:
                said.add(event.message)
                say(event.message)


def _publish(result: Comparison | Ablation, args: Namespace) -> None:
    print(result.dumps() if args.json else markdown(result), end="")
    if args.report:
        _write(args.report, result.dumps())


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


def _write(path: Path, content: str | bytes) -> None:
    try:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}.") from error
