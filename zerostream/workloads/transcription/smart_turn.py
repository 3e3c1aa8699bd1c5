"""Smart Turn v3, which hears from a turn's words and tune whether its speaker has finished. It runs on the CPU."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from zerostream.core.errors import CheckpointError
from zerostream.media.recordings import Samples
from zerostream.weights.hub import Source
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

SETTING, DEFAULT_MODEL, FILE = "ZEROSTREAM_SMART_TURN", "pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx"
SECONDS = 8


def find() -> tuple[Path | None, str | None]:
    """The weights, from the hub id or the folder in `$ZEROSTREAM_SMART_TURN`, or else why they cannot be had."""
    return _fetch(os.environ.get(SETTING) or DEFAULT_MODEL)


def finished(weights: Path, samples: Samples) -> float:
    """The probability that a turn is over, from its samples so far."""
    session, extractor = _load(weights)
    last = samples[-SECONDS * SAMPLE_RATE :]
    padded = np.pad(last, (SECONDS * SAMPLE_RATE - len(last), 0))
    features = extractor(padded, sampling_rate=SAMPLE_RATE, do_normalize=True, return_tensors="np").input_features
    return float(session.run(None, {"input_features": features})[0].item())


@cache
def _fetch(model: str) -> tuple[Path | None, str | None]:
    try:
        weights = Source.parse(model, {}).fetch([FILE]) / FILE
    except CheckpointError as error:
        return None, str(error)
    return (weights, None) if weights.exists() else (None, f"there is no {FILE} in {Path(model).name}.")


@cache
def _load(weights: Path) -> tuple[Any, Any]:
    import onnxruntime
    from transformers import WhisperFeatureExtractor

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # calls run side by side instead
    # The weights are int8. Without VNNI, x86's default kernels for them overflow, by enough to change decisions.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
    return session, WhisperFeatureExtractor(chunk_length=SECONDS)
