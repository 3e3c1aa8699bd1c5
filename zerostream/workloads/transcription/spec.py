"""Transcription on the command line and in the app."""

from __future__ import annotations

import os
from argparse import ArgumentParser
from pathlib import Path

from zerostream.core.spec import WorkloadSpec
from zerostream.core.workload import Workload
from zerostream.weights.checkpoints import read_json
from zerostream.workloads.transcription.workload import DEFAULT_MODEL, Transcription

SETTING = "ZEROSTREAM_WHISPER"


class TranscriptionSpec(WorkloadSpec):
    create, default_model, command = Transcription, DEFAULT_MODEL, "transcribe"
    larger_model = "openai/whisper-large-v3-turbo"
    purpose = "stream the words in a recording"
    served: Transcription | None = None
    """The app's Whisper, if its weights are trained. Cloning and intelligibility use it too."""

    def add_flags(self, parser: ArgumentParser) -> None:
        super().add_flags(parser)
        about = "the same as --task translate"
        parser.add_argument("--translate", action="store_const", dest="task", const="translate", help=about)

    def fits(self, folder: Path) -> bool:
        return (path := folder / "config.json").exists() and read_json(path).get("model_type") == "whisper"

    def open(self, model: str | None) -> Workload:
        return super().open(os.environ.get(SETTING) or None if model is None else model)

    def roomy_default(self) -> str | None:
        return None if os.environ.get(SETTING) else super().roomy_default()

    def check(self, model: str | None) -> None:
        self._share(self.open(model))  # speech loads first, and must not download another

    def for_app(self, model: str | None) -> tuple[Workload, str | None]:
        workload, cause = super().for_app(model or os.environ.get(SETTING))
        self._share(workload)
        return workload, cause

    def _share(self, workload: Workload) -> None:
        TranscriptionSpec.served = workload if isinstance(workload, Transcription) and workload.source else None
