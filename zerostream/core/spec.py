"""What a workload's folder hands to the command line and the app."""

from __future__ import annotations

import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import ClassVar

from zerostream.core.errors import DownloadError
from zerostream.core.progress import say
from zerostream.core.requests import Request
from zerostream.core.workload import Workload


class WorkloadSpec:
    """Subclassed once for each workload, and listed in `zerostream.workloads.registry`."""

    create: ClassVar[Callable[[str], Workload]]
    default_model: ClassVar[str]
    purpose: ClassVar[str]
    """What its command does."""
    file: ClassVar[str | None] = None
    """The metavar of `--out`, if the output is a file."""

    def add_flags(self, parser: ArgumentParser) -> None:
        """The workload's own flags, named after the parameters of its `request` method."""

    def add_commands(self, add: Callable[[str, str], ArgumentParser]) -> None:
        """Further commands: `add(name, purpose).set_defaults(run=...)`, where `run(args)` may return an exit status."""

    def request(self, workload: Workload, args: Namespace) -> Request:
        return workload.request(
            **{name: getattr(args, name) for name in inspect.signature(workload.request).parameters}
        )

    def for_app(self, model: str | None) -> tuple[Workload, str | None]:
        """The loaded workload and, if seeded weights stand in for those asked for, the cause.

        Only a failed download is stood in for, so that the app still starts. A damaged checkpoint is an error.
        """
        model, cause = model or self.default_model, None
        say(f"      {model}")
        try:
            workload = type(self).create(model)
            workload.load()
        except DownloadError as error:
            cause = str(error)
            say(f"      {cause} Using seeded random weights, for timing only.")
            workload = type(self).create("seeded-1.7b" if "1.7b" in model.lower() else "seeded")
            workload.load()
        return workload, cause


def add_sampling_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    parser.add_argument("--top-k", type=int, metavar="K", help="0 cuts nothing")
    parser.add_argument("--top-p", type=float, metavar="P", help="1 cuts nothing")
    parser.add_argument("--repetition-penalty", type=float, metavar="R", help="1 is no penalty")
