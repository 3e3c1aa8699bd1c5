"""The transcription workload's Whisper, to fill in a recording's transcript and to judge whether speech is clear."""

from __future__ import annotations

import os
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from optim import Options, Store
from optim.cache import Cache
from zerostream.core.errors import CheckpointError, DownloadError, RequestError
from zerostream.media.text import LANGUAGE_CODES
from zerostream.weights.hub import Source
from zerostream.workloads.speech.cloning.clip import Samples, resample
from zerostream.workloads.transcription import DEFAULT_MODEL, Transcription, loader
from zerostream.workloads.transcription.engine import TranscriptionEngine
from zerostream.workloads.transcription.features import FRAMES_PER_SECOND, WINDOW_FRAMES
from zerostream.workloads.transcription.parameters import TranscriptionParameters
from zerostream.workloads.transcription.request import TranscriptChunk
from zerostream.workloads.transcription.spec import SETTING, TranscriptionSpec
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

DEFAULT_WHISPER, RATE, WINDOW_SECONDS = DEFAULT_MODEL, SAMPLE_RATE, WINDOW_FRAMES // FRAMES_PER_SECOND
_unserved: Cache[str, Transcription] = Cache()
_on_gpu: Cache[tuple[Transcription, str], TranscriptionEngine] = Cache("upload")
"""Only the scheduler's thread uses a GPU. On the host, callers may come at once, so each starts an engine."""


def whisper_name() -> str:
    served = TranscriptionSpec.served
    return served.model if served else os.environ.get(SETTING) or DEFAULT_WHISPER


def fetch_whisper(name: str) -> Path:
    if isinstance(found := _download(name), str):
        raise DownloadError(found)
    return found


@cache
def _download(name: str) -> Path | str:
    """The folder, or why there is none. A failure is kept too, so that no GPU call waits on a second try."""
    try:
        return Source.parse(name, loader.REVISIONS).fetch([*loader.SMALL_FILES, *loader.WEIGHT_FILES])
    except DownloadError as error:
        return str(error)


def _whisper() -> Transcription:
    def read() -> Transcription:
        fetch_whisper(name)
        return Transcription(name)

    name = whisper_name()
    return TranscriptionSpec.served or _unserved.get(name, read)


@torch.no_grad()
def transcribe(samples: Samples, language: str = "auto", device: str = "cpu") -> str:
    """The words in mono `samples` at 24 kHz, of any length. It runs here and now, in float32, with no switch on."""
    whisper = _whisper()
    try:
        code = whisper.vocabulary.language(LANGUAGE_CODES.get(language))
    except RequestError as error:
        raise CheckpointError(f"{whisper.model} cannot transcribe {language}.") from error
    heard = resample(samples, RATE)
    padded = np.pad(heard, (0, max(0, RATE - len(heard))))
    request = whisper.check(TranscriptionParameters(language=code, seed=0, task="transcribe"), padded)
    start = partial(whisper.start, torch.device(device), torch.float32, Store())
    engine = start() if device == "cpu" else _on_gpu.get((whisper, device), start)
    return whisper.join([event for event in engine.stream(request, Options()) if isinstance(event, TranscriptChunk)])


def word_error_rate(said: str, heard: str, language: str = "auto") -> float | None:
    """None if `said` has no words."""
    return _whisper().error_rate(said, heard, LANGUAGE_CODES.get(language))
