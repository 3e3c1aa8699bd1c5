"""Speech on the command line and in the app."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import torch

from zerostream.core.errors import CheckpointError
from zerostream.core.outputs import check_outputs, check_suffix, model_folders, write_file
from zerostream.core.progress import say
from zerostream.core.requests import Request
from zerostream.core.spec import WorkloadSpec
from zerostream.core.workload import Workload
from zerostream.weights.checkpoints import read_json
from zerostream.workloads.speech import transcription
from zerostream.workloads.speech.parameters import RECORDING, TRANSCRIPT
from zerostream.workloads.speech.router import AUTO, Router

APP_DOCUMENT = 100_000
"""Characters, or about two hours. The app holds a result in memory."""


class SpeechSpec(WorkloadSpec):
    create, default_model, purpose, file = Router, AUTO, "speak a text or a document into an audio file", "F.wav"

    def fits(self, folder: Path) -> bool:
        return (path := folder / "config.json").exists() and read_json(path).get("model_type") == "qwen3_tts"

    def add_commands(self, add: Callable[[str, str], ArgumentParser]) -> None:
        parser = add("voice", "save the voice in a recording, if you have the right to use it")
        parser.add_argument("reference", type=Path, metavar="FILE", help=RECORDING)
        parser.add_argument("--reference-text", metavar="WORDS", help=TRANSCRIPT)
        parser.add_argument("--out", type=Path, required=True, metavar="F.safetensors", help="the file to write")
        parser.add_argument("--model", default=AUTO, help="a Base model: a hub id or a folder (default: 0.6B-Base)")
        parser.set_defaults(run=_save_voice)

    def request(self, workload: Workload, args: Namespace) -> Request:
        request = super().request(workload, Namespace(**{**vars(args), "model": None}))  # --model made the router
        if getattr(args, "intelligibility", False) and workload.serving(request).weights == "trained":
            transcription.fetch_whisper(transcription.whisper_name())
        return request

    def for_app(self, model: str | None) -> tuple[Workload, str | None]:
        """Only the first model and folders are loaded now, and the rest on their first request.

        On ZeroGPU all are, as a warm worker would never see what the web process loaded after its fork.
        """
        router = Router(model or AUTO)
        router.max_document = APP_DOCUMENT
        for name in router.names:
            say(f"      {name}")
            router.prepare(name, name == router.names[0] or Path(name).is_dir() or "SPACES_ZERO_GPU" in os.environ)
            if name in router.causes:
                say(f"      {router.causes[name]} Using seeded random weights, for timing only.")
        if router.weights == "trained" and torch.cuda.is_available():
            say(f"      {transcription.whisper_name()}")
            try:
                transcription.fetch_whisper(
                    transcription.whisper_name()
                )  # or a comparison would download it on GPU time
            except CheckpointError as error:
                say(f"      {error} There will be no transcripts or word error rates.")
        return router, next(iter(router.causes.values()), None) if router.weights == "seeded" else None


def _save_voice(args: Namespace) -> None:
    check_outputs([args.out], [args.reference, *model_folders(args.model)])
    check_suffix(args.out, [".safetensors"])
    voice = Router(args.model).clone(args.reference, args.reference_text)
    write_file(args.out, voice.dumps())
    print(args.out)
    say(f"{'In context' if voice.frames else 'Speaker embedding only'}, from {voice.weights} weights.")
