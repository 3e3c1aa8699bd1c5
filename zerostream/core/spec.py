"""What a workload's folder hands to the command line and the app."""

from __future__ import annotations

import inspect
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import torch

from zerostream.core.errors import DownloadError
from zerostream.core.parameters import SamplingParameters, add_flags
from zerostream.core.progress import say
from zerostream.core.requests import Request
from zerostream.core.workload import Workload

ROOMY_BYTES = 20e9


class WorkloadSpec:
    """Subclassed once for each workload, and listed in `zerostream.workloads.registry`."""

    create: ClassVar[Callable[[str], Workload]]
    default_model: ClassVar[str]
    larger_model: ClassVar[str | None] = None
    """The default of the app and of a conversation, on a GPU with room for it."""
    purpose: ClassVar[str]
    """What its command does."""
    command: ClassVar[str | None] = None
    """Its command's name, if that is not the workload's."""
    file: ClassVar[str | None] = None
    """The metavar of `--out`, if the output is a file."""

    def add_flags(self, parser: ArgumentParser) -> None:
        """The workload's own flags, named after the parameters of its `request` method."""
        if parameters := getattr(type(self).create, "parameters", None):
            add_flags(parser, parameters)

    def fits(self, folder: Path) -> bool:
        """Whether the checkpoint in `folder`, of which only config.json may be there, is this workload's kind."""
        return False

    def open(self, model: str | None) -> Workload:
        """The workload for a caller who wants this very model, or an error."""
        return type(self).create(self.default_model if model is None else model)

    def roomy_default(self) -> str | None:
        """`larger_model` where it applies. None stands for the usual default."""
        roomy = self.larger_model and torch.cuda.is_available()
        return self.larger_model if roomy and torch.cuda.get_device_properties(0).total_memory > ROOMY_BYTES else None

    def check(self, model: str | None) -> None:
        """Read the model's name and config, and download nothing large. Raises what loading it would."""
        self.open(model).offered()

    def add_commands(self, add: Callable[[str, str], ArgumentParser]) -> None:
        """Further commands: `add(name, purpose).set_defaults(run=...)`, where `run(args)` may return an exit status."""

    def request(self, workload: Workload, args: Namespace) -> Request:
        names = inspect.signature(workload.request).parameters
        return workload.request(**{name: getattr(args, name) for name in names if hasattr(args, name)})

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
    add_flags(parser, SamplingParameters)
