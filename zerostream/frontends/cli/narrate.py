"""The speech command: a text or a document into an audio file, a pipe or a dry run."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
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
from zerostream.media.documents import read_cover
from zerostream.media.documents.document import MAX_COVER_BYTES
from zerostream.media.files import read_small
from zerostream.media.script import Script, plain_script
from zerostream.media.tags import Cover, Tags
from zerostream.pipelines.narration import mixing
from zerostream.pipelines.narration.assembly import Assembly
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
    chapters = "say only these chapters of a document, by their numbers in --dry-run"
    parser.add_argument("--chapters", type=_ranges, action="extend", metavar="N-N,N", help=chapters)
    parser.add_argument("--cover", type=Path, metavar="F.jpg", help="the file's picture, in place of the document's")
    parser.set_defaults(refuse=parser.error)


def speak(args: Namespace) -> tuple[Router, Receipt] | None:
    if not (args.out or args.dry_run):
        args.refuse("the following arguments are required: --out")
    if args.out == Path("/dev/stdout"):
        args.out = PIPE
    check_files(args, [] if args.out == PIPE else None)
    router = Router(AUTO if args.model is None else args.model)
    flags: dict[str, Any] = {each.name: getattr(args, each.name, None) for each in fields(SpeechParameters)}
    flags["model"] = None
    given = SpeechParameters(**flags)
    if args.dry_run:
        _show(_chosen(router.rehearse(given), args), args)
        return None
    streamed = args.out == PIPE or is_device(args.out)
    if args.out == PIPE and sys.stdout.isatty():
        raise RequestError("--out - writes audio to standard output: pipe it to a player, or redirect it.")
    if args.retake or args.chapters:
        _check_choices(script_for(given, router.max_document), streamed, args)
    cover, notes = _cover(args)
    request, options = router.check(given), args.use or default_options(router)
    if isinstance(request, NarrationRequest):
        script = _chosen(request.script, args)
        request = replace(request, script=replace(script, notes=(*script.notes, *notes)))
        if not streamed:
            return router, _record(router, request, options, cover, args)

    job = job_for(router.name, router, request, options)
    events: Any = _narrated(router, job, args) if isinstance(job, Narration) else results(router, job, args)
    with writing(args.out), closing(events), _destination(args.out, cover) as add:
        for event in events:
            if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                add(event.chunk.pcm())
    if args.subtitles:
        texts = [segment.text for segment in request.segments]
        script = request.script if isinstance(request, NarrationRequest) else plain_script(texts, given.speed)
        frames = event.details["segment_frames"] if len(texts) > 1 else [event.steps]
        audio_files.write_subtitles(args.subtitles, mixing.timeline(script, frames))
    return router, event


def _record(
    router: Router, request: NarrationRequest, options: Options, cover: Cover | None, args: Namespace
) -> Receipt:
    """Make the takes that are missing, and put them all together as they come."""
    settings, script = (options.names, Placement.choose(args.dtype).dtype), request.script
    with Takes.open(args.out, request, settings, args.seed is not None, args.retake) as takes:
        if kept := takes.kept():
            say(f"{len(kept):,} of {len(script.said):,} segments are already in {takes.folder}.")
        with Assembly.into(args.out, takes, cover) as assembly:
            with closing(_narrated(router, Narration(router.name, takes.request, options, kept), args)) as events:
                for event in events:
                    if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                        assembly.keep(event.chunk)
            start, left = time.perf_counter(), len(script.said) - len(assembly.spans)
            with _bar(f"Writing {args.out.name}", left, disable=not left) as bar:
                while assembly.advance():
                    bar.update()
        if args.subtitles:
            audio_files.write_subtitles(args.subtitles, assembly.spans)
    notes = [*event.notes, *audio_files.lost_chapters(args.out, len(mixing.chapters(script, assembly.spans)))]
    if damaged := [index + 1 for index in takes.damaged]:
        notes.append(f"Takes that were damaged on disk were made again: {len(damaged):,}, from segment {damaged[0]}.")
    notes.append(f"{takes.folder} keeps the segments for a retake or an edit. Delete it when you have finished.")
    details = {"encoding_ms": round((time.perf_counter() - start) * 1e3, 2), "damaged_segments": damaged}
    return replace(event, notes=notes, details={**event.details, **details})


def _cover(args: Namespace) -> tuple[Cover | None, list[str]]:
    """With a note if the document's own cannot be used, as that is no reason to refuse a book."""
    takes_one = args.out.suffix.lower() in audio_files.SUFFIXES.keys() - {".wav"} and not is_device(args.out)
    if args.cover:
        if not takes_one:
            raise RequestError("A WAV or a pipe has no place for a cover: write a .m4b, .mp3, .opus or .flac file.")
        return Cover.of(read_small(args.cover, "cover", MAX_COVER_BYTES)), []
    try:
        content = read_cover(args.file) if args.file and takes_one else None
        return Cover.of(content) if content else None, []
    except RequestError as error:
        return None, [f"The document's cover was left out: give one with --cover. {error}"]


def _narrated(router: Router, job: Any, args: Namespace) -> Any:
    """The job's deliveries and receipt, with a progress bar that weighs each line by its length."""
    script, kept = job.request.script, job.kept or {}
    weights = {index + 1: len(line.text) for index, line in script.said.items() if index not in kept}
    title = f"Speaking segment {{}} of {len(script.lines)}".format
    with (
        closing(Service({router.name: router}, args.dtype, open_store()).run(job)) as events,
        _bar(title(min(weights, default=len(script.lines))), sum(weights.values()), disable=not weights) as bar,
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


def _destination(out: Path, cover: Cover | None) -> AbstractContextManager[audio_files.Add]:
    if out != PIPE:
        return audio_files.audio_file(out, Tags(cover=cover))
    return audio_files.audio_stream(sys.stdout.buffer)


def _chosen(script: Script, args: Namespace) -> Script:
    return script.only(args.chapters) if args.chapters else script


def _check_choices(script: Script | None, streamed: bool, args: Namespace) -> None:
    """Before any weights are read."""
    if args.retake and (script is None or streamed):
        raise RequestError("A retake needs a document and a file to write: give --file, and a file as --out.")
    if script is None:
        raise RequestError("Only a document has chapters: give it with --file.")
    said = _chosen(script, args).said
    for number in sorted(args.retake, reverse=True):
        if number - 1 not in said:
            why = f"there are {len(script.lines)}" if number > len(script.lines) else "it is in another chapter"
            raise RequestError(f"There is no segment {number} to retake: {why}. See --dry-run.")


def _show(script: Script, args: Namespace) -> None:
    voices: dict[str | None, str] = {name: str(voice) for name, voice in read_cast(args.cast).items()}
    narrator = args.voice or args.reference or args.speaker or ("designed" if args.instruct else DEFAULT_SPEAKER)
    voices[None] = str(narrator)
    chapters = [
        {
            "number": chapter.number,
            "title": chapter.title,
            "first_segment": chapter.lines[0] + 1,
            "last_segment": chapter.lines[-1] + 1,
            "seconds": round(script.seconds_of(chapter.lines), 1),
            "chosen": chapter.lines[0] in script.said,
        }
        for chapter in script.chapters
    ]
    if args.json:
        segments = [
            {
                "number": index + 1,
                **asdict(line),
                "voice": voices.get(line.speaker),
                "seconds": round(line.seconds / script.speed, 1),
            }
            for index, line in script.said.items()
        ]
        whole = {"title": script.title, "seconds": round(script.seconds, 1), "notes": script.notes}
        _print(json.dumps({"segments": segments, "chapters": chapters, **whole}))
        return
    _print("\n".join([*_listing(script, voices), *(_contents(chapters) if len(chapters) > 1 else ())]))
    say(f"{len(script.said):,} segments, about {tqdm.format_interval(script.seconds)}.", *script.notes)


def _print(text: str) -> None:
    """A book's script is often read through `head`, and may have letters that the terminal lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _listing(script: Script, voices: dict[str | None, str]) -> Iterator[str]:
    for index, line in script.said.items():
        if line.chapter:
            yield f"== {line.chapter}"
        pause = f"{line.pause:g} s" if line.pause else ""
        yield f"{index + 1:>5} {pause:>7}  {line.speaker or 'narrator'} ({voices.get(line.speaker)}): {line.text}"


def _contents(chapters: list[dict[str, Any]]) -> Iterator[str]:
    """After the segments, where a terminal still shows it."""
    yield "\nChapter    Length     Segments"
    for each in chapters:
        length, segments = tqdm.format_interval(each["seconds"]), f"{each['first_segment']}-{each['last_segment']}"
        yield f"{each['number']:>7} {length:>9} {segments:>12}  {each['title']}{' (left out)' * (not each['chosen'])}"


def _role(value: str) -> tuple[str, str | Path]:
    name, equals, voice = (part.strip() for part in value.partition("="))
    if not (name and equals and voice):
        raise ArgumentTypeError(f"write {value[:40]!r} as NAME=VOICE")
    return name, Path(voice).expanduser() if Path(voice).suffix or os.sep in voice else voice


def _pronunciation(value: str) -> str | Path:
    return value if "=" in value and not os.path.exists(value) else Path(value)


def _ranges(value: str) -> list[range]:
    found = [re.fullmatch(r"([1-9]\d{0,8})(?:[-–]([1-9]\d{0,8}))?", part) for part in value.replace(" ", "").split(",")]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else range(0) for each in found]
    if not all(ranges):
        raise ArgumentTypeError("give chapters' numbers from 1, and ranges from low to high, as in 2-5,9")
    return ranges


def _numbers(value: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,8}(,[1-9]\d{0,8})*", value := value.replace(" ", "")):
        raise ArgumentTypeError("give segments' numbers from 1, as in 12,40")
    return [int(number) for number in value.split(",")]
