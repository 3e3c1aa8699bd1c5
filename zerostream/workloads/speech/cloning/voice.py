"""A cloned voice, and the safetensors file that keeps it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from zerostream.core.errors import RequestError
from zerostream.media.files import read_small
from zerostream.workloads.speech.config import CODEBOOKS, CodecConfig

FORMAT, VERSION = "zerostream-voice", 1
MAX_FILE_BYTES = 1_000_000
MAX_FRAMES = 400
MAX_TRANSCRIPT_CHARACTERS = 1000


@dataclass(frozen=True, eq=False)
class Voice:
    """Plain data. It travels inside its owner's request, and nothing else holds on to it."""

    embedding: NDArray[np.float32]
    """[the talker's width]"""
    weights: str
    """Whether `trained` or `seeded` weights made it."""
    transcript: str = ""
    codes: NDArray[np.int64] | None = None
    """The recording as frames [F, 16], for in-context cloning. They come with the transcript or not at all."""

    @property
    def frames(self) -> int:
        return 0 if self.codes is None else len(self.codes)

    def dumps(self) -> bytes:
        tensors = {"embedding": self.embedding, **({} if self.codes is None else {"codes": self.codes})}
        about = {"format": FORMAT, "version": str(VERSION), "weights": self.weights, "transcript": self.transcript}
        return save({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, about)


def read_voice(path: Path) -> Voice:
    read_small(path, "voice file", MAX_FILE_BYTES)
    try:
        with safe_open(path, framework="pt") as file:
            about, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise RequestError("The voice file is not a saved voice, or is truncated.") from error
    if about.get("format") != FORMAT:
        raise RequestError("The voice file is a safetensors file, but not a saved voice.")
    if (version := about.get("version", "")) != str(VERSION):
        raise RequestError(f"The voice file has version {version[:10]!r}, and this zerostream reads {VERSION}.")
    embedding, codes, transcript = tensors.get("embedding"), tensors.get("codes"), about.get("transcript", "")
    if embedding is None or embedding.dtype != torch.float32 or embedding.ndim != 1 or not embedding.isfinite().all():
        raise RequestError("The voice file is damaged: its embedding is not a row of numbers.")
    if (codes is None) != (not transcript.strip()):
        raise RequestError("The voice file is damaged: it has only one of its codes and its transcript.")
    if codes is not None and not _are_frames(codes):
        raise RequestError(f"The voice file is damaged: its codes are not 1 to {MAX_FRAMES} frames of the codec.")
    weights = "seeded" if about.get("weights") == "seeded" else "trained"
    return Voice(embedding.numpy().copy(), weights, transcript, None if codes is None else codes.numpy().copy())


def _are_frames(codes: torch.Tensor) -> bool:
    """A code outside its table would be a fault on the GPU, which no later request would survive."""
    if codes.dtype != torch.int64 or codes.shape[1:] != (CODEBOOKS,) or not 0 < len(codes) <= MAX_FRAMES:
        return False
    return bool(codes.min() >= 0 and codes.max() < CodecConfig.codebook_size)
