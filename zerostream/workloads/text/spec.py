"""Text on the command line and in the app."""

from __future__ import annotations

import os
from argparse import ArgumentParser
from pathlib import Path

from zerostream.core.spec import WorkloadSpec
from zerostream.weights.checkpoints import read_json
from zerostream.workloads.text.workload import CONTEXT_VARIABLE, DEFAULT_MODEL, Text


def add_context_flag(parser: ArgumentParser) -> None:
    """The flag sets the variable, which also reaches the processes that a server starts."""

    def tokens(value: str) -> int:
        os.environ[CONTEXT_VARIABLE] = str(int(value))
        return int(value)

    parser.add_argument(
        "--max-context",
        type=tokens,
        metavar="N",
        help="The most tokens in a chat's prompt and reply together. The default is the model's own.",
    )


class TextSpec(WorkloadSpec):
    create, default_model, purpose = Text, DEFAULT_MODEL, "stream a chat model's reply"
    larger_model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

    def add_flags(self, parser: ArgumentParser) -> None:
        super().add_flags(parser)
        add_context_flag(parser)

    def fits(self, folder: Path) -> bool:
        """Any transformers model that is no other workload's, so that the loader can say why it is not supported."""
        config = read_json(path) if (path := folder / "config.json").exists() else {}
        return "model_type" in config
