"""Whisper, to fill in a recording's transcript and to judge whether speech can be understood."""

from __future__ import annotations

import os
import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

import torch

from optim.cache import Cache
from zerostream.core.errors import CheckpointError, DownloadError
from zerostream.weights.hub import Source
from zerostream.workloads.speech.cloning.clip import Samples, resample
from zerostream.workloads.speech.text import LANGUAGE_CODES, UNSPACED

DEFAULT_WHISPER = "openai/whisper-small"
RATE, WINDOW_SECONDS = 16_000, 30
_on_host: Cache[tuple[str, str], tuple[Any, Any]] = Cache()
_on_gpu: Cache[tuple[str, str], tuple[Any, Any]] = Cache("upload")


def whisper_name() -> str:
    return os.environ.get("ZEROSTREAM_WHISPER") or DEFAULT_WHISPER


def fetch_whisper(name: str) -> Path:
    if isinstance(found := _download(name), str):
        raise DownloadError(found)
    return found


@cache
def _download(name: str) -> Path | str:
    """The folder, or why there is none. A failure is kept too, so that no GPU call waits on a second try."""
    try:
        return Source.parse(name, {}).fetch(["*.json", "*.txt", "model.safetensors"])
    except DownloadError as error:
        return str(error)


def _whisper(name: str, device: str) -> tuple[Any, Any]:
    return (_on_host if device == "cpu" else _on_gpu).get((name, device), lambda: _load(name, device))


def _load(name: str, device: str) -> tuple[Any, Any]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    folder = fetch_whisper(name)
    try:
        model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
        return WhisperProcessor.from_pretrained(folder), model.to(device)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{name} cannot be loaded as Whisper: {str(error).splitlines()[0]}") from error


@cache
def _tokenizer(name: str) -> Any:
    from transformers import WhisperTokenizer

    return WhisperTokenizer.from_pretrained(fetch_whisper(name))


def transcribe(samples: Samples, language: str = "auto", device: str = "cpu") -> str:
    """The words in mono `samples` at 24 kHz, of any length."""
    processor, model = _whisper(whisper_name(), device)
    audio = resample(samples, RATE)
    # Past its window Whisper goes on from the last timestamp. Within it, the input must be padded to the window.
    long = len(audio) > WINDOW_SECONDS * RATE
    padding = {"truncation": False, "padding": "longest"} if long else {}
    inputs = processor(audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **padding)
    inputs = inputs.to(device)
    tokens = model.generate(**inputs, task="transcribe", language=LANGUAGE_CODES.get(language), return_timestamps=long)
    return processor.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)[0].strip()


def word_error_rate(said: str, heard: str, language: str = "auto") -> float | None:
    """None if `said` has no words. Chinese and Japanese are counted by the character."""
    import jiwer

    english = language == "english" or (language == "auto" and all(c.isascii() for c in said if c.isalpha()))
    expected, found = (_words(text, english) for text in (said, heard))
    return jiwer.wer(expected, found) if expected else None


def _words(text: str, english: bool) -> str:
    """Without case and punctuation and, in English, with one spelling for "Mr" and "mister" or "2" and "two"."""
    text = unicodedata.normalize("NFKC", text).replace("’", "'")
    text = re.sub(r"[][()<>]", " ", text)  # Whisper's normaliser would drop the words between them
    if english:
        text = _tokenizer(whisper_name()).normalize(text)
    return " ".join(re.findall(rf"(?=\w)[{UNSPACED}]|[^\W{UNSPACED}]+", text.lower()))
