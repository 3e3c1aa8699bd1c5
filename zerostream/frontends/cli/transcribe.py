"""The transcribe command with `--out`: any number of recordings, each into a file of its own."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import fields
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from zerostream.core.errors import RequestError, RunError, ZerostreamError
from zerostream.core.events import Delivery
from zerostream.core.handle import SIGNAL_SECONDS
from zerostream.core.outputs import check_outputs, model_folders, write_file, writing
from zerostream.core.receipt import Receipt
from zerostream.media.recordings import clock_time
from zerostream.serving.packages import open_store
from zerostream.serving.runner import Placement
from zerostream.serving.service import Service
from zerostream.workloads.registry import WORKLOADS
from zerostream.workloads.transcription.parameters import TranscriptionParameters
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}
AT_ONCE = 8
"""Recordings that share a GPU's steps. A CPU takes one at a time."""


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("more", nargs="*", type=Path, metavar="FILE", help="further recordings, which need --out")
    about = "write each transcript there, named after its recording; one recording can also go to a file, such as F.srt"
    parser.add_argument("--out", type=Path, metavar="FOLDER", help=about)
    parser.set_defaults(format=None)


def to_files(args: Namespace) -> None:
    """A recording that fails is an error at the end, when the others have been written."""
    format, outs = _outputs(args)
    given = {each.name: getattr(args, each.name) for each in fields(TranscriptionParameters)} | {"format": format}
    workload = WORKLOADS[args.workload].open(args.model)
    workload.request(**given | {"file": (np.zeros(SAMPLE_RATE), SAMPLE_RATE)})  # a bad flag is refused just once
    workload.load()
    service = Service({args.workload: workload}, args.dtype, open_store())
    on_gpu = Placement.choose(args.dtype).device.type == "cuda"

    def transcribe(file: Path, advance: Callable[[float], object]) -> Receipt:
        job, parts = service.job(args.workload, given | {"file": file}, args.use, shared=on_gpu), []
        for event in service.run(job):
            if isinstance(event, Delivery):
                chunk: Any = event.chunk
                parts.append(chunk.text)
                if chunk.position:
                    advance(min(1, chunk.position / job.request.seconds))
        if event.stop_reason == "cancelled":
            raise RunError("Stopped.")
        text = "".join(parts)
        write_file(outs[file], text + "\n" * (text[-1:] not in "\n"))
        return event

    shape = "{desc} {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left"
    pace, done, failed = 0.1 if sys.stderr.isatty() else 10, dict.fromkeys(outs, 0.0), 0
    with (
        tqdm(desc="Transcribing", total=len(outs), bar_format=shape, mininterval=pace, miniters=0, smoothing=0) as bar,
        ThreadPoolExecutor(AT_ONCE if on_gpu else 1) as pool,
        closing(service),
    ):

        def advance(file: Path, share: float) -> None:
            done[file] = share
            with bar.get_lock():
                bar.update(sum(done.values()) - bar.n)

        results = {file: pool.submit(transcribe, file, partial(advance, file)) for file in outs}
        try:
            for file, result in results.items():
                while not result.done():
                    wait([result], SIGNAL_SECONDS)
                try:
                    line, remarks = _told(file, outs[file], result.result(), args.json)
                    bar.write(line)
                except ZerostreamError as error:
                    remarks, failed = [str(error)], failed + 1
                advance(file, 1)
                for remark in remarks:
                    bar.write(f"{file}: {remark}", sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    if failed:
        raise RunError(f"{failed} of {len(outs)} recordings could not be transcribed.")


def _told(file: Path, out: Path, receipt: Receipt, as_json: bool) -> tuple[str, list[str]]:
    """The line for standard output, and those for standard error."""
    if as_json:
        return json.dumps({"file": str(file), "out": str(out), **receipt.to_json()}), []
    details, skipped = receipt.details, (f"skipped {name}: {why}" for name, why in receipt.skipped.items())
    heard = f"{clock_time(details['audio_seconds'])} of sound, language {details['language'] or 'unknown'}"
    return str(out), [f"{heard}, seed {receipt.seed}", *skipped, *receipt.notes]


def _outputs(args: Namespace) -> tuple[str, dict[Path, Path]]:
    """The format, and where each recording's transcript goes."""
    files, out = list(dict.fromkeys([args.file, *args.more])), args.out
    if out is None:
        raise RequestError("Several recordings need a folder to go to: give --out FOLDER.")
    named = next((name for name, suffix in SUFFIXES.items() if suffix == out.suffix.lower() and not out.is_dir()), None)
    if named and (len(files) > 1 or args.format not in (None, named)):
        raise RequestError(f"Cannot write {out}: it would hold one recording, as {named}. Give a folder as --out.")
    format = named or args.format or "text"
    outs = {files[0]: out}
    if not named:
        outs = {file: out / f"{name}{SUFFIXES[format]}" for file, name in _names(files).items()}
        with writing(out):
            out.mkdir(parents=True, exist_ok=True)
    alike = [*(file for file in files if named or file.suffix.lower() == SUFFIXES[format]), *model_folders(args.model)]
    for path in outs.values():
        check_outputs([path], alike)
    return format, outs


def _names(files: list[Path]) -> dict[Path, str]:
    """A recording's stem; where two have the same, their whole names; and failing that, their folders' too."""
    names: dict[Path, str] = {}
    for naming in (attrgetter("stem"), attrgetter("name"), lambda file: f"{file.absolute().parent.name}-{file.name}"):
        tried = {file: names.get(file) or naming(file) for file in files}
        uses = Counter(name.casefold() for name in tried.values())
        names |= {file: name for file, name in tried.items() if uses[name.casefold()] == 1}
    if clash := next((file for file in files if file not in names), None):
        raise RequestError(f"The transcript of {clash} would have the name of another: transcribe it apart.")
    return {file: names[file] for file in files}
