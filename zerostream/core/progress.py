"""Lines of progress for whoever started the process."""

import sys


def say(*lines: str) -> None:
    """Progress goes to standard error, which keeps standard output for results."""
    print(*lines, sep="\n", file=sys.stderr, flush=True)
