"""The command line's grammar."""

from __future__ import annotations

import argparse
from argparse import ArgumentParser
from pathlib import Path
from typing import Any, NoReturn

from optim import SWITCHES, Options
from zerostream.compare.budget import DEFAULT_SECONDS
from zerostream.frontends.cli import check
from zerostream.serving.runner import DTYPES
from zerostream.weights.seeded import SEEDED_MODELS
from zerostream.workloads.registry import WORKLOADS

EXHAUSTIVE_SECONDS = 180.0
SET_HELP = f"all, none, or a comma-separated list of {', '.join(SWITCHES)}"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _switches(value: str) -> Options:
    try:
        return Options.parse(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _model_flags(parser: ArgumentParser, default: str) -> None:
    seeded = ", ".join(SEEDED_MODELS)
    parser.add_argument("--model", help=f"a hub id, a folder, or random weights: {seeded} (default: {default})")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument("--seed", type=int, metavar="N", help="default: a random one, given in the receipt")


def _use_flag(parser: ArgumentParser, default: str = "on a GPU all, less aoti for speech; on a CPU none") -> None:
    parser.add_argument("--use", type=_switches, metavar="SET", help=f"{SET_HELP} (default: {default})")


def _study_flags(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--budget", type=float, metavar="SECONDS", help=f"time to fit into (default: {default})")
    parser.add_argument("--report", type=Path, metavar="F.json", help="also save the report")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, not Markdown")


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="zerostream", description="Stream from open models, and see what each optimisation is worth.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str, parent: Any = commands) -> ArgumentParser:
        return parent.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    def add_workload(name: str, purpose: str, parent: Any) -> ArgumentParser:
        command = add(name, purpose, parent)
        command.set_defaults(workload=name, out=None)
        WORKLOADS[name].add_flags(command)
        _model_flags(command, WORKLOADS[name].default_model)
        return command

    _serve_flags(add("serve", "run the web app"))
    for name, spec in WORKLOADS.items():
        stream = add_workload(name, spec.purpose, commands)
        if spec.file:
            stream.add_argument("--out", type=Path, required=True, metavar=spec.file, help="the file to write")
        _use_flag(stream)
        stream.add_argument("--json", action="store_true", help="print only the receipt, as JSON")

    comparisons = add("compare", "time two sets of switches against each other").add_subparsers(required=True)
    ablations = add("ablate", "measure what each switch is worth").add_subparsers(required=True)
    for name, spec in WORKLOADS.items():
        compare = add_workload(name, f"compare on {name}", comparisons)
        compare.add_argument("--a", type=_switches, default="none", metavar="SET", help=f"{SET_HELP} (default: none)")
        compare.add_argument("--b", type=_switches, default="all", metavar="SET", help="likewise (default: all)")
        if spec.file:
            compare.add_argument(
                "--out", type=Path, metavar=spec.file, help="also write both outputs, as F.a.* and F.b.*"
            )
        if purpose := getattr(type(spec).create, "intelligibility", None):
            compare.add_argument("--intelligibility", action="store_true", help=purpose)
        _study_flags(compare, f"{DEFAULT_SECONDS:g}")
        ablate = add_workload(name, f"ablate on {name}", ablations)
        ablate.add_argument("--all", action="store_true", help="measure every combination")
        _use_flag(ablate, default="all")
        _study_flags(ablate, f"{DEFAULT_SECONDS:g}, or {EXHAUSTIVE_SECONDS:g} with --all")

    build = add("compile", "build the AOTI packages and Triton kernels for this machine")
    _served_flags(build)
    _use_flag(build, default="all; each subset is built")
    build.add_argument("--publish", metavar="OWNER/REPO", help="upload the packages to this hub repository")

    add("report", "print a saved report as Markdown").add_argument("file", type=Path, metavar="F.json")
    for spec in WORKLOADS.values():
        spec.add_commands(add)
    check.add_command(add)
    return parser


def _served_flags(parser: ArgumentParser) -> None:
    _model_flags(parser, "each tab's own; a checkpoint goes to the tab that it fits")
    served = "which tabs to serve, and with what (default: $ZEROSTREAM_MODELS, or all with their default models)"
    parser.add_argument("--models", metavar="NAME[=MODEL],...", help=served)
    packages = "a folder, or OWNER/REPO@REVISION (default: $ZEROSTREAM_PACKAGES, or the user's cache)"
    parser.add_argument("--packages", metavar="SOURCE", help=packages)


def _serve_flags(parser: ArgumentParser) -> None:
    _served_flags(parser)
    _use_flag(parser)
    parser.add_argument("--temperature", type=float, metavar="T", help="like --use and --seed, the page's first value")
    parser.add_argument("--host", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, help="default: 7860, or the next that is free")
