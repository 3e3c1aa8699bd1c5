"""The `zerostream` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from zerostream.core.errors import ZerostreamError
from zerostream.frontends.cli.arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except ZerostreamError as error:
        print(f"zerostream: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("zerostream: stopped.", file=sys.stderr)
        return 130
