"""The speech command: a text or a document into an audio file, a pipe or a dry run."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from optim import Options
from zerostream.core.errors import RequestError
from zerostream.core.events import Delivery, Status
from zerostream.core.outputs import is_device, writing
from zerostream.core.progress import say
from zerostream.core.receipt import Receipt
from zerostream.frontends.cli.files import check_files
from zerostream.frontends.cli.running import results
from zerostream.media import audio_files
from zerostream.media.direction import read_cast
from zerostream.media.script import Script, plain_script
from zerostream.pipelines.narration import mixing
from zerostream.pipelines.narration.pipeline import Narration
from zerostream.pipelines.narration.takes import Takes
from zerostream.serving.jobs import job_for
from zerostream.serving.packages import open_store
from zerostream.serving.runner import Placement, default_options
from zerostream.serving.service import Service
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.narration_request import NarrationRequest, script_for
from zerostream.workloads.speech.parameters import DEFAULT_SPEAKER, SpeechParameters
from zerostream.workloads.speech.router import AUTO, Router

PIPE = Path("-")


def add_flags(parser: ArgumentParser) -> None:
    formats = ", ".join(audio_files.SUFFIXES)
    parser.add_argument("--out", type=Path, metavar="F.wav", help=f"the file to write ({formats}), or - for a pipe")
    parser.add_argument("--subtitles", type=Path, metavar="F.srt", help="also write each segment's times (.srt, .vtt)")
    cast = "give the lines that begin NAME: a preset, or a saved voice's file; repeat it for each name"
    parser.add_argument("--cast", type=_role, action="append", metavar="NAME=VOICE", help=cast)
    pronounce = "how to say a word, or a file of such lines; it can be repeated"
    parser.add_argument("--say", type=_pronunciation, action="append", metavar="WORD=SOUND", help=pronounce)
    parser.add_argument("--speed", type=float, metavar="X", help="the pace, from 0.25 to 4, at the same pitch")
    parser.add_argument("--dry-run", action="store_true", help="only show what would be said, and by whom")
    retake = "make these segments of a document again, with new seeds"
    parser.add_argument("--retake", type=_numbers, action="extend", default=[], metavar="N,N", help=retake)
    parser.set_defaults(refuse=parser.error)


def speak(args: Namespace) -> tuple[Router, Receipt] | None:
    if not (args.out or args.dry_run):
        args.refuse("the following arguments are required: --out")
    if args.out == Path("/dev/stdout"):
        args.out = PIPE
    check_files(args, [] if args.out == PIPE else None)
    router = Router(AUTO if args.model is None else args.model)
    flags: dict[str, Any] = {each.name: getattr(args, each.name) for each in fields(SpeechParameters)}
    flags["model"] = None
    given = SpeechParameters(**flags)
    if args.dry_run:
        _show(router.rehearse(given), args)
        return None
    streamed = args.out == PIPE or is_device(args.out)
    if args.out == PIPE and sys.stdout.isatty():
        raise RequestError("--out - writes audio to standard output: pipe it to a player, or redirect it.")
    if args.retake:
        _check_retake(args.retake, script_for(given, router.max_document), streamed)
    request, options = router.check(given), args.use or default_options(router)
    if isinstance(request, NarrationRequest) and not streamed:
        return router, _record(router, request, options, args)

    job = job_for(router.name, router, request, options)
    events: Any = _narrated(router, job, args) if isinstance(job, Narration) else results(router, job, args)
    with writing(args.out), closing(events), _destination(args.out) as add:
        for event in events:
            if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                add(event.chunk.pcm())
    if args.subtitles:
        texts = [segment.text for segment in request.segments]
        script = request.script if isinstance(request, NarrationRequest) else plain_script(texts, given.speed)
        frames = event.details["segment_frames"] if len(texts) > 1 else [event.steps]
        audio_files.write_subtitles(args.subtitles, mixing.timeline(script, frames))
    return router, event


def _record(router: Router, request: NarrationRequest, options: Options, args: Namespace) -> Receipt:
    """Make the takes that are missing, and then put them all together."""
    settings = (options.names, Placement.choose(args.dtype).dtype)
    with Takes.open(args.out, request, settings, args.seed is not None, args.retake) as takes:
        request, kept = takes.request, takes.kept()
        if kept:
            say(f"{len(kept):,} of {len(request.segments):,} segments are already in {takes.folder}.")
        with closing(_narrated(router, Narration(router.name, request, options, kept), args)) as events:
            for event in events:
                if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                    takes.keep(event.chunk)
        start, spans = time.perf_counter(), mixing.timeline(request.script, event.details["segment_frames"])
        with _bar(f"Writing {args.out.name}", len(spans)) as bar:
            takes.write(args.out, spans, bar.update)
        if args.subtitles:
            audio_files.write_subtitles(args.subtitles, spans)
    encoding = {"encoding_ms": round((time.perf_counter() - start) * 1e3, 2)}
    note = f"{takes.folder} keeps the segments for a retake or an edit. Delete it when you have finished."
    return replace(event, notes=[*event.notes, note], details={**event.details, **encoding})


def _narrated(router: Router, job: Any, args: Namespace) -> Any:
    """The job's deliveries and receipt, with a progress bar that weighs each line by its length."""
    lines, kept = job.request.script.lines, job.kept or {}
    weights = {index + 1: len(line.text) for index, line in enumerate(lines) if index not in kept}
    title = f"Speaking segment {{}} of {len(lines)}".format
    with (
        closing(Service({router.name: router}, args.dtype, open_store()).run(job)) as events,
        _bar(title(min(weights, default=len(lines))), sum(weights.values()), disable=not weights) as bar,
    ):
        for event in events:
            if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk) and event.chunk.segment in weights:
                bar.set_description_str(title(event.chunk.segment), refresh=False)
                bar.update(weights.pop(event.chunk.segment))
            if not isinstance(event, Status):
                yield event
            elif event.done is None:
                bar.write(event.message, file=sys.stderr)


def _bar(title: str, total: int, disable: bool = False) -> Any:
    shape = "{desc} {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left"
    pace = 0.1 if sys.stderr.isatty() else 10  # a log keeps every drawing
    return tqdm(desc=title, total=total, bar_format=shape, mininterval=pace, miniters=0, smoothing=0, disable=disable)


def _destination(out: Path) -> AbstractContextManager[audio_files.Add]:
    if out != PIPE:
        return audio_files.audio_file(out)
    return audio_files.audio_stream(sys.stdout.buffer)


def _check_retake(numbers: Iterable[int], script: Script | None, streamed: bool) -> None:
    if script is None or streamed:
        raise RequestError("A retake needs a document and a file to write: give --file, and a file as --out.")
    if (highest := max(numbers)) > len(script.lines):
        raise RequestError(f"There is no segment {highest} to retake: there are {len(script.lines)}. See --dry-run.")


def _show(script: Script, args: Namespace) -> None:
    voices: dict[str | None, str] = {name: str(voice) for name, voice in read_cast(args.cast).items()}
    narrator = args.voice or args.reference or args.speaker or ("designed" if args.instruct else DEFAULT_SPEAKER)
    voices[None] = str(narrator)
    if args.json:
        segments = [
            {
                "number": number,
                **asdict(line),
                "voice": voices.get(line.speaker),
                "seconds": round(line.seconds / script.speed, 1),
            }
            for number, line in enumerate(script.lines, 1)
        ]
        whole = {"title": script.title, "seconds": round(script.seconds, 1), "notes": script.notes}
        _print(json.dumps({"segments": segments, **whole}))
        return
    _print("\n".join(_listing(script, voices)))
    say(f"{len(script.lines):,} segments, about {tqdm.format_interval(script.seconds)}.", *script.notes)


def _print(text: str) -> None:
    """A book's script is often read through `head`, and may have letters that the terminal lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _listing(script: Script, voices: dict[str | None, str]) -> Iterator[str]:
    for number, line in enumerate(script.lines, 1):
        if line.chapter:
            yield f"== {line.chapter}"
        pause = f"{line.pause:g} s" if line.pause else ""
        yield f"{number:>5} {pause:>7}  {line.speaker or 'narrator'} ({voices.get(line.speaker)}): {line.text}"


def _role(value: str) -> tuple[str, str | Path]:
    name, equals, voice = (part.strip() for part in value.partition("="))
    if not (name and equals and voice):
        raise ArgumentTypeError(f"write {value[:40]!r} as NAME=VOICE")
    return name, Path(voice).expanduser() if Path(voice).suffix or os.sep in voice else voice


def _pronunciation(value: str) -> str | Path:
    return value if "=" in value and not os.path.exists(value) else Path(value)


def _numbers(value: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,8}(,[1-9]\d{0,8})*", value := value.replace(" ", "")):
        raise ArgumentTypeError("give segments' numbers from 1, as in 12,40")
    return [int(number) for number in value.split(",")]
