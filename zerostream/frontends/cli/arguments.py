"""The command line's grammar."""

from __future__ import annotations

from argparse import ArgumentParser
from typing import Any, NoReturn

from zerostream.frontends.cli import check, serve, stream, study
from zerostream.workloads.registry import WORKLOADS


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="zerostream", description="Stream from open models, and see what each optimisation is worth.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str, parent: Any = commands) -> ArgumentParser:
        return parent.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    for group in (stream, serve, study):
        group.add_commands(add)
    for spec in WORKLOADS.values():
        spec.add_commands(add)
    check.add_command(add)
    return parser
