"""Transcription as the front ends and the service see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from optim import Options, Store
from zerostream.core.errors import RequestError
from zerostream.core.parameters import request_method
from zerostream.core.requests import checked_count, checked_seed, checked_text
from zerostream.core.workload import Workload
from zerostream.media.recordings import Samples
from zerostream.weights.checkpoints import placed
from zerostream.weights.hub import Source
from zerostream.workloads.transcription import loader
from zerostream.workloads.transcription.engine import TranscriptionEngine
from zerostream.workloads.transcription.error_rate import word_error_rate
from zerostream.workloads.transcription.hearing import TRIES
from zerostream.workloads.transcription.model import Whisper
from zerostream.workloads.transcription.parameters import (
    MAX_PROMPT_CHARACTERS,
    MAX_REFERENCE_CHARACTERS,
    TranscriptionParameters,
)
from zerostream.workloads.transcription.passages import WINDOW
from zerostream.workloads.transcription.reading import Reading
from zerostream.workloads.transcription.request import TranscriptChunk, TranscriptionRequest
from zerostream.workloads.transcription.sound import SHORT_SECONDS, checked_sound
from zerostream.workloads.transcription.vocabulary import Vocabulary
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE, silero

DEFAULT_MODEL = "openai/whisper-small"
READING_SPEED = 200
"""Times real time, at which a slow core decodes a recording and finds its speech."""
USUAL_TOKENS, MOST_TOKENS = 8, 40
"""For a second of audio: what brisk speech needs, and where Whisper is taken to be going round in circles."""


class Transcription(Workload):
    """Creating one reads the config and the tokenizer. The weights wait for `load`."""

    name = "transcription"
    step_name = "token"
    parameters, slots = TranscriptionParameters, 512
    step_functions = ("next_token",)
    inapplicable = MappingProxyType({"predictor_graph": "does not apply: only speech has a codebook predictor"})
    off_by_default = MappingProxyType({"aoti": "Its first use waits a minute or more for the compiler."})
    intelligibility = "Also give each arm's word error rate, against the true words."

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        from transformers import WhisperConfig

        self.model = model
        self.source = None if model in loader.SEEDED else Source.parse(model, loader.REVISIONS)
        if self.source is None:
            self.config = WhisperConfig(**loader.SEEDED[model])
            self.vocabulary, self.spellings = Vocabulary.seeded(self.config.vocab_size), dict[str, str]()
        else:
            folder = self.source.fetch(loader.SMALL_FILES)
            self.config = loader.read_config(folder)
            self.vocabulary, self.spellings = loader.read_vocabulary(folder, self.config)

    request = request_method(TranscriptionParameters, TranscriptionRequest)

    def check(self, given: TranscriptionParameters, samples: Samples | None = None) -> TranscriptionRequest:
        """`samples`, mono at 16 kHz, take the place of the file. Of a long file, only the start is decoded here."""
        language, prompt, seed = self.vocabulary.language(given.language), self._prompt(given), checked_seed(given.seed)
        task, track = self.vocabulary.task(given.task), checked_count(given.track, "The track", highest=1000)
        if not 0 <= given.temperature <= 1:
            raise RequestError(f"The temperature must be from 0 to 1, not {given.temperature}.")
        said = (given.reference_text or "").strip() or None
        said = said and checked_text(said, "reference text", MAX_REFERENCE_CHARACTERS)
        sound = checked_sound(given.file if samples is None else (samples, SAMPLE_RATE), track)
        seconds = sound.recording.seconds if sound.recording else len(sound.samples) / SAMPLE_RATE
        whole: Any = sound.recording or sound.samples
        if seconds <= SHORT_SECONDS:
            whole = tuple(Reading(sound.samples, given.vad, self.config.num_mel_bins).passages())
        elif given.vad:
            silero()  # if it is missing, that is known before any GPU time
        tokens = 2 * self.config.max_target_positions + int(seconds * MOST_TOKENS)
        return TranscriptionRequest(
            seed=seed,
            max_steps=tokens * (TRIES if self.source else 1),
            path=given.path,
            sound=whole,
            sample=sound.samples[:WINDOW],
            seconds=seconds,
            language=language,
            task=task,
            prompt=prompt,
            temperature=given.temperature,
            vad=given.vad,
            retries=given.retries,
            word_times=given.word_times,
            reference_text=said,
            format=given.format,
            notes=sound.notes,
            tracks=sound.tracks,
        )

    def _prompt(self, given: TranscriptionParameters) -> tuple[int, ...]:
        if not (words := (given.prompt or "").strip()):
            return ()
        tokens = self.vocabulary.encode(" " + checked_text(words, "prompt", MAX_PROMPT_CHARACTERS))
        if len(tokens) > (limit := self.config.max_target_positions // 2 - 1):
            raise RequestError(f"The prompt is too long: {len(tokens):,} tokens, and the limit is {limit}.")
        return tuple(tokens)

    def error_rate(self, said: str, heard: str, language: str | None = None) -> float | None:
        return word_error_rate(said, heard, language, self.spellings)

    @cached_property
    def network(self) -> tuple[Whisper, str]:
        return loader.load_network(self.config, self.source)

    def load(self) -> None:
        self.weights = self.network[1]

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> TranscriptionEngine:
        model, weights = self.network
        error_rate = self.error_rate if weights == "trained" else None
        return TranscriptionEngine(placed(model, device, dtype), self.vocabulary, store, error_rate)

    def example(self) -> TranscriptionRequest:
        request = self.check(TranscriptionParameters(seed=0, vad=False), np.zeros(SAMPLE_RATE, np.float32))
        return replace(request, max_steps=3, fixed_length=True)

    def gpu_seconds(self, request: TranscriptionRequest, options: Options) -> float:
        """Room for brisk speech, for a window that fills up, and for reading a long file. Random weights fill all."""
        seconds, capacity = request.seconds, self.config.max_target_positions
        tokens = min(request.max_steps, capacity + seconds * (USUAL_TOKENS if self.source else MOST_TOKENS))
        side_by_side = min(max(1, seconds / 60), 8) if request.vad and request.path != "single" else 1
        step = (1 + self.config.decoder_layers) * (0.15e-3 if options.steady_graph else 1e-3)
        return 6 + seconds / READING_SPEED + tokens * step / side_by_side

    def join(self, chunks: Sequence[TranscriptChunk]) -> str:
        return "".join(chunk.text for chunk in chunks)
