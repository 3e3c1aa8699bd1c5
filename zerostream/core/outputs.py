"""Writing a user's file. It never replaces an input, and it is either written whole or left as it was."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from zerostream.core.errors import RequestError

PROMISING = (
    *(".aac", ".flac", ".m4a", ".m4b", ".mp3", ".ogg", ".opus", ".wav", ".avi", ".gif", ".mkv", ".mov"),
    *(".mp4", ".webm", ".csv", ".html", ".json", ".md", ".pdf", ".srt", ".vtt", ".npy", ".npz", ".pt", ".safetensors"),
)
"""Suffixes that tell a reader what format to expect."""


def is_device(path: Path) -> bool:
    """Such as /dev/null or a named pipe. It is written in place, and its name says nothing of the format."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def check_suffix(path: Path, suffixes: Collection[str]) -> None:
    """Where there is one format, any name will do that does not promise another."""
    suffix = path.suffix.lower()
    if suffix not in suffixes and (len(suffixes) > 1 or suffix in PROMISING) and not is_device(path):
        *others, last = suffixes
        choice = f"{', '.join(others)} or {last}" if others else last
        raise RequestError(f"Cannot write {path}: its suffix chooses the format, and must be {choice}.")


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Before any work. An input that is a folder stands for the files in it."""
    read = [file for path in inputs for file in (path.rglob("*") if os.path.isdir(path) else [path])]
    written: list[Path] = []
    for path in outputs:
        if is_device(path):
            continue
        real = _real(path)
        needed = [real.parent, real] if os.path.lexists(real) else [real.parent]
        if (
            os.path.isdir(real)
            or not os.path.isdir(real.parent)
            or not all(os.access(each, os.W_OK) for each in needed)
        ):
            raise RequestError(f"Cannot write {path}: it is a folder, or it or its folder is missing or read-only.")
        if source := next((other for other in read if _same(path, other)), None):
            raise RequestError(f"Cannot write {path}: it would replace the input {source}.")
        if any(_same(path, other) for other in written):
            raise RequestError(f"Cannot write {path}: it is named for two outputs.")
        written.append(path)


def model_folders(models: str | None) -> list[Path]:
    """The checkpoints on disk that a `--model` names, which are inputs too."""
    named = (Path(os.path.expanduser(name)) for name in {models, *models.split(",")} if name) if models else ()
    return [folder for folder in named if os.path.isfile(folder / "config.json")]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's errors in one line."""
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended well. A link is written through."""
    with writing(path):
        if is_device(path):
            with path.open("wb") as device:
                yield device
            return
        real = _real(path)
        draft = real.with_name(f".{real.name[-60:]}.part")  # always the same, so that a kill leaves at most one
        with alone(draft.with_suffix(".lock"), path):
            try:
                draft.unlink(missing_ok=True)
                with draft.open("xb") as file:
                    if real.exists():
                        shutil.copymode(real, draft)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(real)
            finally:
                draft.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def alone(lock: Path, path: Path) -> Iterator[None]:
    """Keep other processes from writing `path`. The system lets go of the lock if this one is killed."""
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout as error:
        raise RequestError(f"Cannot write {path}: another run is writing it.") from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return _real(one) == _real(other)
