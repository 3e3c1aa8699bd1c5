"""Speech as the faces and the worker see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

from optim import Options, Store
from zerostream import seeded
from zerostream.checkpoints import Source, placed
from zerostream.errors import RequestError
from zerostream.speech import audio, loader
from zerostream.speech.config import FRAME_SAMPLES, SAMPLE_RATE, SEEDED
from zerostream.speech.engine import SpeechEngine
from zerostream.speech.prompt import Encoder, build_prompt, load_encoder
from zerostream.speech.request import (
    MAX_CHARACTERS,
    MAX_INSTRUCTION_CHARACTERS,
    MAX_PROMPT_ROWS,
    SAMPLING,
    SpeechRequest,
    checked_name,
    runaway_cap,
)
from zerostream.workload import Workload, checked_count, checked_sampling, checked_seed, checked_text

DEFAULT_MODEL = "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice"
DEFAULT_SPEAKER = "aiden"


class Speech(Workload):
    """Creating one reads the config and the tokenizer. The weights wait for `load`."""

    name = "speech"
    step_name = "frame"
    step_seconds = FRAME_SAMPLES / SAMPLE_RATE
    fidelity_steps = 17  # 256 predictions, once the prefill's frame is left out
    step_functions = ("talk", "predict")

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        self.model = model
        self.source = None if model in SEEDED else Source.parse(model, loader.REVISIONS)
        if self.source is None:
            self.config = SEEDED[model]
            self.encode: Encoder = partial(seeded.encode, vocabulary=self.config.ids.im_start)
        else:
            folder = self.source.fetch(["*.json", "merges.txt"])
            self.config, self.encode = loader.read_config(folder), load_encoder(folder)

    @property
    def default_speaker(self) -> str:
        return DEFAULT_SPEAKER if DEFAULT_SPEAKER in self.config.speakers else next(iter(self.config.speakers), "")

    def request(
        self,
        text: str,
        speaker: str | None = None,
        language: str | None = None,
        instruct: str | None = None,
        *,
        max_frames: int | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> SpeechRequest:
        """Check the input and tokenise it. None means the default; for the seed, a random one."""
        config = self.config
        tokens = self.encode(checked_text(text, "text", MAX_CHARACTERS).strip())
        speaker = checked_name(self.default_speaker if speaker is None else speaker, config.speakers, "speaker")
        languages = {"auto": None, **config.languages}
        language = checked_name("auto" if language is None else language, languages, "language")
        dialect = config.dialects.get(speaker) if language in ("auto", "chinese") else None
        prompt = build_prompt(
            config.ids, tokens, config.speakers[speaker], dialect or languages[language], self._instruction(instruct)
        )
        if len(prompt) > MAX_PROMPT_ROWS:
            raise RequestError(f"The text is too long: {len(prompt):,} tokens, and the limit is {MAX_PROMPT_ROWS}.")
        cap = runaway_cap(len(tokens), len(prompt))
        return SpeechRequest(
            seed=checked_seed(seed),
            max_steps=cap if max_frames is None else min(cap, checked_count(max_frames, "The frame limit")),
            prompt=prompt,
            sampling=checked_sampling(
                SAMPLING, temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty
            ),
            cap=cap,
        )

    def _instruction(self, instruct: str | None) -> list[int]:
        if not (instruct and instruct.strip()):
            return []
        if not self.config.takes_instructions:
            raise RequestError(
                "The 0.6B model takes no instructions: leave the instruction out, or use the 1.7B model."
            )
        return self.encode(checked_text(instruct, "instruction", MAX_INSTRUCTION_CHARACTERS).strip())

    @cached_property
    def networks(self) -> loader.Networks:
        return loader.load_networks(self.config, self.source)

    def load(self) -> None:
        self.weights = self.networks.weights

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> SpeechEngine:
        # The codec stays in float32, as published: BF16 weights alone would add audible noise.
        codec = placed(self.networks.codec, device, torch.float32)
        return SpeechEngine(self.config, placed(self.networks.model, device, dtype), codec, store)

    def example(self) -> SpeechRequest:
        return replace(self.request("Hello.", max_frames=3, seed=0), fixed_length=True)

    def gpu_seconds(self, request: SpeechRequest, options: Options) -> float:
        talker, predictor = 0.006 if options.steady_graph else 0.035, 0.014 if options.predictor_graph else 0.085
        return 8 + request.max_steps * (talker + predictor)

    def join(self, chunks: Sequence[audio.AudioChunk]) -> bytes:
        return audio.wav(chunks)

    def rates(self, steps: int, seconds: float) -> dict[str, float]:
        played = steps * FRAME_SAMPLES / SAMPLE_RATE
        return {"audio_seconds": round(played, 2), "realtime_factor": round(played / seconds, 3)}
