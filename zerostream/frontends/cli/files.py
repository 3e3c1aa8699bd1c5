"""The files that a command reads and writes."""

from __future__ import annotations

import io
import wave
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from zerostream.core.events import Chunk
from zerostream.core.outputs import check_outputs, check_suffix, is_device, model_folders, replacing, write_file
from zerostream.core.workload import Workload
from zerostream.media import audio_files
from zerostream.workloads.registry import WORKLOADS

OUTPUTS = ("out", "report", "subtitles")


def check_files(args: Namespace, outs: Sequence[Path] | None = None) -> None:
    """Refuse, before any work, an output that cannot be written, is of no known format, or would replace an input.

    `outs` are the files that `--out` stands for, if they are not just itself.
    """
    out, report, subtitles = (getattr(args, name, None) for name in OUTPUTS)
    outs = list(filter(None, [out])) if outs is None else outs
    check_outputs([*outs, *filter(None, (report, subtitles))], _inputs(args))
    usual = [Path(WORKLOADS[args.workload].file or "").suffix]
    media = audio_files.SUFFIXES if args.workload == "speech" else usual
    for path, suffixes in ((outs and outs[0], media), (report, [".json"]), (subtitles, audio_files.SUBTITLES)):
        if path:
            check_suffix(path, suffixes)


def arms(out: Path | None) -> list[Path]:
    """Where a comparison writes its two outputs."""
    return [out.parent / f"{out.stem}.{arm}{out.suffix}" for arm in "ab"] if out else []


def write(path: Path, content: str | bytes) -> None:
    """Write what a workload's `join` gave, or a report. Speech is encoded as the suffix asks."""
    if isinstance(content, bytes) and path.suffix.lower() in audio_files.SUFFIXES:
        with wave.open(io.BytesIO(content)) as sound, audio_files.audio_file(path) as add:
            add(sound.readframes(sound.getnframes()))
    else:
        write_file(path, content)


def save(path: Path, workload: Workload, chunks: Iterable[Chunk]) -> None:
    """Write a stream's output, which goes to disk as it is made where the workload can do that."""
    if is_device(path):
        return write_file(path, workload.join(list(chunks)))
    with replacing(path) as draft:
        workload.save(chunks, Path(draft.name))


def _inputs(args: Namespace) -> Iterator[Path]:
    """Every path among the arguments but the outputs, so that a new flag is covered without being listed."""

    def paths(value: object) -> Iterator[Path]:
        if isinstance(value, Path):
            yield value
        elif isinstance(value, list | tuple):
            yield from (path for each in value for path in paths(each))

    yield from paths([value for name, value in vars(args).items() if name not in OUTPUTS])
    yield from model_folders(args.model)
