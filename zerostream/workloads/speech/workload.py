"""One speech model, as the front ends and the service see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import cast

import numpy as np
import torch

from optim import Options, Store
from optim.cache import Cache
from zerostream.core.errors import RequestError
from zerostream.core.parameters import OPEN, request_method, sampling_of
from zerostream.core.requests import checked_count, checked_sampling, checked_seed
from zerostream.core.workload import Workload
from zerostream.media.text import MAX_CHARACTERS, checked_words, split
from zerostream.weights import seeded
from zerostream.weights.hub import Source
from zerostream.workloads.speech import audio, loader
from zerostream.workloads.speech.cloning.clip import Samples
from zerostream.workloads.speech.cloning.voice import MAX_TRANSCRIPT_CHARACTERS, Voice
from zerostream.workloads.speech.codec.shared import Codecs
from zerostream.workloads.speech.config import CLONE, CODEBOOKS, DESIGN, FRAME_SAMPLES, PRESET, SAMPLE_RATE, SEEDED
from zerostream.workloads.speech.engine import SpeechEngine
from zerostream.workloads.speech.incoming import split_as_it_comes
from zerostream.workloads.speech.parameters import DEFAULT_SPEAKER, SpeechParameters
from zerostream.workloads.speech.prompt import SILENT, Direction, Encoder, load_encoder
from zerostream.workloads.speech.request import (
    MAX_ANCHOR_FRAMES,
    MAX_INSTRUCTION_CHARACTERS,
    MAX_SIDE_TOKENS,
    RAMP,
    Segment,
    SpeechRequest,
    checked_name,
    runaway_cap,
)

DEFAULT_MODEL = f"{loader.FAMILY}0.6B-CustomVoice"
MAX_OPEN_FRAMES = 10**6
"""More than the caps of any text that is streamed in."""
OPEN_SECONDS = 40
"""The GPU time asked for it, as its sender sets the pace."""
CLOSING_SILENCE = SAMPLE_RATE // 2
"""A reference that stops on a word would be continued from the middle of that word."""


class SpeechWorkload(Workload):
    """What one model and a choice of models have in common."""

    name = "speech"
    step_name = "frame"
    parameters, slots = SpeechParameters, 768
    request = request_method(SpeechParameters, SpeechRequest)
    step_seconds = FRAME_SAMPLES / SAMPLE_RATE
    off_by_default = MappingProxyType({"aoti": "With the other four on, it is not worth its compile."})
    fidelity_steps = 17  # 256 predictions, once the prefill's frame is left out
    step_functions = ("talk", "predict")
    intelligibility = "Also give Whisper's word error rate on each arm's audio."

    def join(self, chunks: Sequence[audio.AudioChunk]) -> bytes:
        return audio.wav(chunks)

    def rates(self, steps: int, seconds: float) -> dict[str, float]:
        played = steps * FRAME_SAMPLES / SAMPLE_RATE
        return {"audio_seconds": round(played, 2), "realtime_factor": round(played / seconds, 3)}


class Speech(SpeechWorkload):
    """Creating one reads the config and the tokenizer. The weights wait for `load`."""

    def __init__(self, model: str = DEFAULT_MODEL, codecs: Codecs | None = None) -> None:
        self.model, self._codecs = model, codecs or Codecs()
        self._networks: Cache[None, loader.Networks] = Cache()
        self.source = None if model in SEEDED else Source.parse(model, loader.REVISIONS)
        if self.source is None:
            self.config = SEEDED[model]
            self.encode: Encoder = partial(seeded.encode, vocabulary=self.config.ids.im_start)
        else:
            folder = self.source.fetch(["*.json", "merges.txt"])
            self.config, self.encode = loader.read_config(folder), load_encoder(folder)
        self.weights = "seeded" if self.source is None else "trained"  # until the weights' own metadata is read

    @property
    def default_speaker(self) -> str:
        return DEFAULT_SPEAKER if DEFAULT_SPEAKER in self.config.speakers else next(iter(self.config.speakers), "")

    def check(self, given: SpeechParameters) -> SpeechRequest:
        """Split the text and tokenise it. Here `voice` is a `Voice`: it is the router that reads files."""
        voice = given.voice
        if given.file or given.reference or isinstance(voice, Path) or given.cast or given.say or given.speed != 1:
            raise RequestError("One model takes no files, cast, pronunciations or speed: give them to a Router.")
        config, speaker, language, max_frames = self.config, given.speaker, given.language, given.max_frames
        open_text = cast(object, given.text) is OPEN
        text, streamed = (
            "" if open_text else checked_words(given.text, "text", MAX_CHARACTERS),
            given.stream_text or open_text,
        )
        languages = {"auto": None, **config.languages}
        language = checked_name("auto" if language is None else language, languages, "language")
        row, dialect = self._speaker(speaker, voice)
        tag = (dialect if language in ("auto", "chinese") else None) or languages[language]
        direction = Direction(config.ids, row, tag, self._instruction(given.instruct), bool(streamed))
        transcript = self._side_text(voice and voice.transcript, "transcript", MAX_TRANSCRIPT_CHARACTERS)

        segments, around = [], len(direction.prompt((), transcript, voice.frames if voice else 0))
        for part in [] if open_text else split_as_it_comes(text) if streamed else split(text, language):
            tokens = tuple(self.encode(part))
            segments.append(Segment(part, tokens, runaway_cap(len(tokens), around + len(tokens), config.max_frames)))
        if config.mode == DESIGN and len(segments) > 1:
            segments[0] = replace(segments[0], cap=min(segments[0].cap, MAX_ANCHOR_FRAMES))
        cap = MAX_OPEN_FRAMES if open_text else sum(segment.cap for segment in segments)
        # A caller's settings are for both. The predictor never sees a code twice, so it has no use for a penalty.
        talker = checked_sampling(config.sampling, **sampling_of(given))
        predictor = checked_sampling(config.predictor_sampling, **sampling_of(given))
        predictor = replace(predictor, repetition_penalty=talker.repetition_penalty)
        return SpeechRequest(
            seed=checked_seed(given.seed),
            max_steps=cap if max_frames is None else min(cap, checked_count(max_frames, "The frame limit")),
            model=self.model,
            direction=direction,
            segments=tuple(segments),
            language=language,
            voice=voice,
            transcript=transcript,
            sampling=talker,
            predictor_sampling=None if predictor == talker else predictor,
            segment_frames=config.max_frames,
            path=given.path,
            open_text=open_text,
            cache_salt=given.cache_salt,
        )

    @torch.no_grad()
    def clone(self, samples: Samples, transcript: str | None = None) -> Voice:
        """The voice in a clip from `read_clip`. With the clip's words it is cloned in context too."""
        self._must_clone()
        said = self._side_text(transcript, "transcript", MAX_TRANSCRIPT_CHARACTERS)
        encoders = self.networks.encoders
        assert encoders is not None
        clip = torch.from_numpy(np.pad(samples, (0, CLOSING_SILENCE if said else 0)))
        voice = Voice(encoders[0](clip).numpy(), self.weights)
        if not said:
            return voice
        words = checked_words(transcript, "transcript", MAX_TRANSCRIPT_CHARACTERS)
        return replace(voice, transcript=words, codes=encoders[1](clip).numpy())

    def _must_clone(self) -> None:
        if self.config.mode != CLONE:
            raise RequestError("This model cannot clone a voice: use a Base model.")

    def _speaker(self, speaker: str | None, voice: Voice | None) -> tuple[int | None, int | None]:
        """The speaker's row of the prompt, and the speaker's dialect."""
        config = self.config
        if voice is not None:
            self._must_clone()
        if config.mode == PRESET:
            name = checked_name(self.default_speaker if speaker is None else speaker, config.speakers, "speaker")
            return config.speakers[name], config.dialects.get(name)
        if speaker:
            raise RequestError("This model has no preset speakers: leave the speaker out, or use a CustomVoice model.")
        if config.mode == DESIGN:
            return None, None
        if voice is None:
            raise RequestError("A Base model needs a voice to clone: give a recording or a saved voice.")
        if len(voice.embedding) != config.talker.width:
            raise RequestError(
                f"The voice was saved from a model of another size (width {len(voice.embedding)}, not "
                f"{config.talker.width}): use that model, or clone the recording again."
            )
        if voice.weights == "seeded" and self.source and self.networks.weights == "trained":
            raise RequestError("The voice was saved from random weights, so it is noise: clone the recording again.")
        return SILENT, None

    def _instruction(self, instruct: str | None) -> tuple[int, ...]:
        tokens = self._side_text(instruct, "instruction", MAX_INSTRUCTION_CHARACTERS)
        if self.config.mode == DESIGN and not tokens:
            raise RequestError("Voice design needs a description of the voice: give it as the instruction.")
        if tokens and self.config.mode == CLONE:
            raise RequestError("A cloned voice takes no instructions: leave the instruction out.")
        if tokens and not self.config.takes_instructions:
            raise RequestError("The 0.6B model takes no instructions: leave the instruction out, or use a 1.7B model.")
        return tokens

    def _side_text(self, text: object, what: str, limit: int) -> tuple[int, ...]:
        if text is None or (isinstance(text, str) and not text.strip()):
            return ()
        tokens = self.encode(checked_words(text, what, limit))
        if len(tokens) > MAX_SIDE_TOKENS:
            raise RequestError(f"The {what} is too long: {len(tokens):,} tokens, and the limit is {MAX_SIDE_TOKENS}.")
        return tuple(tokens)

    @property
    def loaded(self) -> bool:
        return bool(self._networks)

    @property
    def networks(self) -> loader.Networks:
        networks = self._networks.get(None, lambda: loader.load_networks(self.config, self.source, self._codecs))
        self.weights = networks.weights
        return networks

    def load(self) -> None:
        self.weights = self.networks.weights

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> SpeechEngine:
        return SpeechEngine(self.config, self.networks, device, dtype, store, self.encode)

    def example(self) -> SpeechRequest:
        instruct, voice = "A calm voice." if self.config.mode == DESIGN else None, None
        if self.config.mode == CLONE:
            codes = np.zeros((1, CODEBOOKS), np.int64)
            voice = Voice(np.zeros(self.config.talker.width, np.float32), self.weights, "Ah.", codes)
        request = self.request("Hello.", instruct=instruct, voice=voice, max_frames=3, seed=0)
        return replace(request, fixed_length=True, chunk_frames=(RAMP[0], RAMP[-1]))  # their tiles cover every size

    def gpu_seconds(self, request: SpeechRequest, options: Options) -> float:
        """A cap is over twice what speech needs, so trained weights get half of each, and room for one runaway."""
        talker, predictor = 0.006 if options.steady_graph else 0.035, 0.014 if options.predictor_graph else 0.085
        if options.steady_graph and options.predictor_graph and options.fusion:
            talker, predictor = 0.003, 0.005
        if request.open_text:
            return 8 + min(OPEN_SECONDS, request.max_steps * FRAME_SAMPLES / SAMPLE_RATE)
        likely = (request.cap + max(segment.cap for segment in request.segments)) / 2
        frames = request.max_steps if self.weights == "seeded" else min(request.max_steps, likely)
        return 8 + (2 if request.transcript else 0) + frames * (talker + predictor)
