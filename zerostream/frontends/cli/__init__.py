"""The `zerostream` command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from zerostream.core.errors import ZerostreamError
from zerostream.frontends.cli.arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    _write_any_letter()
    args = build_parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except ZerostreamError as error:
        print(f"zerostream: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("zerostream: stopped.", file=sys.stderr)
        return 130


def _write_any_letter() -> None:
    """A pipe or a file gets UTF-8, where Windows would choose a code page. A letter that cannot be had is escaped."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            chosen = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            stream.reconfigure(encoding=stream.encoding if chosen else "utf-8", errors="backslashreplace")
