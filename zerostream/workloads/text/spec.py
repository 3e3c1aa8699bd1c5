"""Text on the command line and in the app."""

from __future__ import annotations

from pathlib import Path

from zerostream.core.spec import WorkloadSpec
from zerostream.weights.checkpoints import read_json
from zerostream.workloads.text.workload import DEFAULT_MODEL, Text


class TextSpec(WorkloadSpec):
    create, default_model, purpose = Text, DEFAULT_MODEL, "stream a chat model's reply"

    def fits(self, folder: Path) -> bool:
        """Any transformers model that is no other workload's, so that the loader can say why it is not supported."""
        config = read_json(path) if (path := folder / "config.json").exists() else {}
        return "model_type" in config
