"""A checked request, and the checks that every workload shares."""

from __future__ import annotations

import re
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from optim import Sampling
from zerostream.core.errors import RequestError

MAX_SEED = 2**53 - 1  # what a browser's numbers hold exactly
MAX_MARKS = 100
_SYMBOLS = re.compile(rf"[^\w\s\x00-\x7f]{{{MAX_MARKS + 1},}}")


@dataclass(frozen=True, kw_only=True)
class Request:
    """Checked input. It is plain data, because it is pickled on its way to the GPU."""

    seed: int
    max_steps: int
    fixed_length: bool = False
    """Take exactly `max_steps`, never drawing the end token. For timing."""
    path: str = "auto"
    """The kernels that the caller asked for: `single` or `batched`, or `auto`, which leaves it to the front end."""
    shared: bool = False
    """The front end expects callers to share the GPU, so `auto` means the batched path wherever that can run."""
    prebuffer: int = 0
    """Its first chunks are held until they make up this many steps, or it ends."""


def check_size(text: str, what: str, limit: int) -> None:
    """What must hold before a text is normalised or tokenised, which takes time in the square of a run of marks."""
    if len(text) > limit:
        raise RequestError(f"The {what} is too long: {len(text):,} characters, and the limit is {limit:,}.")
    if has_runaway_marks(text):
        raise RequestError(f"The {what} has more than {MAX_MARKS} combining marks in a row.")


def has_runaway_marks(text: str) -> bool:
    for run in _SYMBOLS.finditer(text):
        marks = (character for character in run[0] if unicodedata.combining(unicodedata.normalize("NFD", character)[0]))
        if next(islice(marks, MAX_MARKS, None), None):
            return True
    return False


def checked_text(text: object, what: str, limit: int) -> str:
    if text is not None and not isinstance(text, str):
        raise RequestError(f"The {what} must be a string, not {type(text).__name__}.")
    if text is None or not text.replace("\ufeff", "").strip():
        raise RequestError(f"The {what} is empty.")
    check_size(text, what, limit)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The {what} is not valid Unicode at character {error.start + 1}.") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def checked_count(value: object, what: str, lowest: int = 1, highest: int = MAX_SEED) -> int:
    if not isinstance(value, int | float) or not lowest <= value <= highest or value % 1:
        raise RequestError(f"{what} must be a whole number from {lowest} to {highest:,}, not {value}.")
    return int(value)


def checked_seed(seed: object) -> int:
    """None draws one. That happens here, in the web process, as forked workers all share one random state."""
    return secrets.randbelow(2**31) if seed is None else checked_count(seed, "The seed", lowest=0)


def checked_sampling(defaults: Sampling, **given: Any) -> Sampling:
    with as_request_error():
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


@contextmanager
def as_request_error() -> Iterator[None]:
    """`optim` reports a bad setting as a ValueError."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise RequestError(str(error)) from error
