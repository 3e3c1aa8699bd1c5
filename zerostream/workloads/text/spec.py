"""Text on the command line and in the app."""

from __future__ import annotations

from argparse import ArgumentParser

from zerostream.core.spec import WorkloadSpec, add_sampling_flags
from zerostream.workloads.text.workload import DEFAULT_MAX_TOKENS, DEFAULT_MODEL, Text


class TextSpec(WorkloadSpec):
    create, default_model, purpose = Text, DEFAULT_MODEL, "stream a chat model's reply"

    def add_flags(self, parser: ArgumentParser) -> None:
        parser.add_argument("prompt", metavar="PROMPT", help="the user's message")
        limit = f"stop after N tokens (default: {DEFAULT_MAX_TOKENS})"
        parser.add_argument("--max-tokens", type=int, metavar="N", help=limit)
        add_sampling_flags(parser)
