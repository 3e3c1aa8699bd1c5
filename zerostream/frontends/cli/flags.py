"""The flags that several commands share."""

from __future__ import annotations

import argparse
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from optim import CHOICES, Options
from zerostream.serving.runner import DTYPES
from zerostream.weights.seeded import SEEDED_MODELS
from zerostream.workloads.registry import WORKLOADS

SET_HELP = f"all, none, or a comma-separated list of {', '.join(CHOICES)}; video also takes fp8_attention"


def switches(value: str) -> Options:
    try:
        return Options.parse(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def model_flags(parser: ArgumentParser, default: str) -> None:
    seeded = ", ".join(SEEDED_MODELS)
    parser.add_argument("--model", help=f"a hub id, a folder, or random weights: {seeded} (default: {default})")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument("--seed", type=int, metavar="N", help="default: a random one, given in the receipt")


def use_flag(
    parser: ArgumentParser, default: str = "on a GPU all, less aoti for speech and transcription; on a CPU none"
) -> None:
    parser.add_argument("--use", type=switches, metavar="SET", help=f"{SET_HELP} (default: {default})")


Add = Callable[..., ArgumentParser]
"""`add(name, purpose)` makes a command, and `add(name, purpose, parent)` a subcommand."""


def workload_command(add: Add, name: str, purpose: str, *parent: Any) -> ArgumentParser:
    command = add(name if parent else WORKLOADS[name].command or name, purpose, *parent)
    command.set_defaults(workload=name, out=None)
    WORKLOADS[name].add_flags(command)
    model_flags(command, WORKLOADS[name].default_model)
    return command
