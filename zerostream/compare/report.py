"""Reading a saved report."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from optim.measure.report import FORMAT, VERSION, Ablation, Arm, Comparison, Context, Effect, Report
from zerostream.core.errors import RequestError

__all__ = ["FORMAT", "VERSION", "Ablation", "Arm", "Comparison", "Context", "Effect", "Report", "load"]

MAX_BYTES = 5_000_000


def _modest_int(digits: str) -> int:
    if len(digits) > 20:
        raise ValueError("a whole number in it has more than 20 digits")
    return int(digits)


def load(path: str | Path) -> Comparison | Ablation:
    """Read a saved report. Anything wrong with the file is a RequestError that says what."""
    from pydantic import TypeAdapter, ValidationError

    path = Path(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path.name} is too large to be a report: the limit is {MAX_BYTES // 10**6} MB.")
        content = json.loads(path.read_bytes(), parse_int=_modest_int)
        json.dumps(content, ensure_ascii=False).encode()  # JSON can spell half a character, which nothing can print
    except OSError as error:
        raise RequestError(f"{path.name} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path.name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise RequestError(f"{path.name} is not a zerostream report.")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise RequestError(
            f"{path.name} is from a newer zerostream (format {version}; this one reads {VERSION}): upgrade."
        )
    kind: Any = next((kind for kind in (Comparison, Ablation) if kind.kind == content.get("kind")), None)
    if version != VERSION or kind is None:
        raise RequestError(f"{path.name} is a malformed report: its version or kind is missing or unknown.")
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:80] or "report"
        raise RequestError(f"{path.name} is a malformed report: {where}: {first['msg']}.") from error
