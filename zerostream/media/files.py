"""Opening a user's file. Messages name it by its role, since on a server its path is not the user's."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

from zerostream.core.errors import RequestError


def opened(path: Path, what: str) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise RequestError(f"The {what} {path.name!r} cannot be read: {error.strerror}.") from error


def read_small(path: Path, what: str, limit: int) -> bytes:
    with opened(path, what) as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise RequestError(f"The {what} is too large: the limit is {limit / 1e6:g} MB.")
    return content
