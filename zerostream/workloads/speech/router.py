"""Several speech models behind one workload. A request goes to the one that it names, or the first that fits."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from optim import Options, Store
from zerostream.core.engine import Engine
from zerostream.core.errors import DownloadError, RequestError
from zerostream.core.parameters import OPEN
from zerostream.media.documents import MAX_DOCUMENT_CHARACTERS
from zerostream.media.script import Script, plain_script
from zerostream.media.text import MAX_CHARACTERS, checked_words, split
from zerostream.workloads.speech.cloning.clip import read_clip
from zerostream.workloads.speech.cloning.voice import MAX_TRANSCRIPT_CHARACTERS, Voice, read_voice
from zerostream.workloads.speech.codec.shared import Codecs
from zerostream.workloads.speech.config import CLONE, DESIGN, PRESET, SEEDED, SpeechConfig
from zerostream.workloads.speech.incoming import split_as_it_comes
from zerostream.workloads.speech.loader import FAMILY, REVISIONS
from zerostream.workloads.speech.narration_request import (
    NarrationRequest,
    PacedRequest,
    converted,
    language_of,
    read_roles,
    script_for,
)
from zerostream.workloads.speech.parameters import SpeechParameters
from zerostream.workloads.speech.request import MAX_INSTRUCTION_CHARACTERS, SpeechRequest, checked_name
from zerostream.workloads.speech.workload import Speech, SpeechWorkload

AUTO = "auto"
SETS = {
    AUTO: list(REVISIONS),
    "seeded": ["seeded", "seeded-1.7b-design", "seeded-base"],
    "seeded-1.7b": ["seeded-1.7b", "seeded-1.7b-design", "seeded-1.7b-base"],
    "seeded-tiny": ["seeded-tiny", "seeded-tiny-design", "seeded-tiny-base"],
}
_SUFFIXES = {PRESET: "", DESIGN: "-design", CLONE: "-base"}


class Router(SpeechWorkload):
    """`model` is a model, the name of a set, or several of those joined by commas. Each is read when first needed."""

    def __init__(self, model: str = AUTO) -> None:
        entries = [model] if Path(model).expanduser().is_dir() else model.split(",")
        self.names = list(dict.fromkeys(name for entry in entries for name in SETS.get(entry, [entry])))
        self.causes: dict[str, str] = {}
        """For each model that runs on seeded weights as it could not be downloaded, why not."""
        self.max_document = MAX_DOCUMENT_CHARACTERS
        self._codecs, self._opened, self._opening = Codecs(), dict[str, Speech](), threading.Lock()

    @classmethod
    def of(cls, speech: Speech) -> Router:
        router = cls(speech.model)
        router.names, router._opened = [speech.model], {speech.model: speech}
        return router

    def label(self, name: str) -> str:
        """What a visitor calls a model. It is never a path."""
        short = [Path(each.removeprefix(FAMILY)).name for each in self.names]
        index = self.names.index(name)
        return short[index] + (f" ({index + 1})" if short.count(short[index]) > 1 else "")

    def open(self, name: str) -> Speech:
        with self._opening:
            if name not in self._opened:
                self._opened[name] = Speech(name, self._codecs)
            return self._opened[name]

    def prepare(self, name: str, load: bool) -> None:
        """For the app, which must start: seeded weights stand in for a model that cannot be downloaded."""
        try:
            speech = self.open(name)
            if load:
                speech.load()
        except DownloadError as error:
            self.causes[name], self._opened[name] = str(error), Speech(stand_in(name), self._codecs)
            if load:
                self._opened[name].load()

    def choose(self, model: str | None, mode: str, instructed: bool = False, voice: Voice | None = None) -> Speech:
        """`model` is a label. With no fitting model the nearest is returned, and its own check says what is wrong."""
        return self.open(self._name(model, mode, instructed, voice))

    def _name(self, model: str | None, mode: str, instructed: bool = False, voice: Voice | None = None) -> str:
        if model:
            labels = {self.label(name).lower(): name for name in self.names}
            if (name := labels.get(str(model).removeprefix(FAMILY).lower())) is None:
                known = ", ".join(map(self.label, self.names))
                raise RequestError(f"Unknown model {str(model)[:40]!r}: choose from {known}.")
            return name

        def misfit(name: str) -> tuple[bool, ...]:
            config = self._config(name)
            wrong_size = voice is not None and len(voice.embedding) != config.talker.width
            return config.mode != mode, wrong_size, instructed and not config.takes_instructions

        return min(self.names, key=misfit)

    def _config(self, name: str) -> SpeechConfig:
        """What a published model can do is known without downloading it."""
        return SEEDED[stand_in(name)] if name in REVISIONS and name not in self._opened else self.open(name).config

    def check(self, given: SpeechParameters) -> SpeechRequest:
        """Read the files, choose the models and load them: here, so that no GPU time goes on a download."""
        script, plain = script_for(given, self.max_document), replace(given, file=None, speed=1.0, cast=None, say=None)
        if script is None:
            request = self._check_voice(plain)
            self.serving(request).load()
            return request if given.speed == 1 else converted(request, PacedRequest, speed=given.speed)
        roles, plain = read_roles(given.cast), replace(plain, text="Ah.")
        voices: dict[str | None, SpeechRequest] = {None: (narrator := self._check_voice(plain))}
        unvoiced = replace(plain, speaker=None, instruct=None, reference=None, reference_text=None, voice=None)
        presets = speech if (speech := self.serving(narrator)).config.mode == PRESET else None  # one model, one batch
        for name, role in roles.items():
            if isinstance(role, str):
                voices[name] = (presets or self.choose(None, PRESET)).check(replace(unvoiced, speaker=role))
            else:
                voices[name] = self.choose(None, CLONE, voice=role).check(replace(unvoiced, voice=role))
        heard = {None, *(line.speaker for line in script.lines)}
        voices = {name: voice for name, voice in voices.items() if name in heard}
        for each in voices.values():
            self.serving(each).load()
        encoders = {name: self.serving(voice).encode for name, voice in voices.items()}
        return NarrationRequest.of(script, voices, encoders, given.max_frames)

    def rehearse(self, given: SpeechParameters) -> Script:
        """What would be said. It reads no weights, and so checks only the voices' names and files."""
        script = script_for(given, self.max_document)
        for role in (given.speaker, *read_roles(given.cast).values()):
            if isinstance(role, str):
                checked_name(role, self._config(self._name(given.model, PRESET)).speakers, "speaker")
        if given.language:
            checked_name(given.language, {"auto": None, **self._config(self.names[0]).languages}, "language")
        if script is None:
            words = checked_words(given.text, "text", MAX_CHARACTERS)
            texts = split_as_it_comes(words) if given.stream_text else split(words, language_of(given))
            return plain_script(texts, given.speed)
        return script

    def _check_voice(self, given: SpeechParameters) -> SpeechRequest:
        text, reference, reference_text, voice = given.text, given.reference, given.reference_text, given.voice
        if cast(object, text) is not OPEN:
            text = checked_words(text, "text", MAX_CHARACTERS)
        for words, what, limit in (
            (given.instruct, "instruction", MAX_INSTRUCTION_CHARACTERS),
            (reference_text, "transcript", MAX_TRANSCRIPT_CHARACTERS),
        ):
            if words and words.strip():
                checked_words(words, what, limit)
        if reference and voice:
            raise RequestError("Give a recording or a saved voice, not both.")
        if not reference and str(reference_text or "").strip():
            raise RequestError("A transcript needs its recording: give the recording too, or leave the transcript out.")
        instructed, cloned = (
            bool((given.instruct or "").strip()),
            read_voice(voice) if isinstance(voice, Path) else voice,
        )
        mode = CLONE if reference or voice else DESIGN if instructed and not given.speaker else PRESET
        samples = read_clip(reference) if reference else None
        speech = self.choose(given.model, mode, instructed, cloned)
        if samples is not None:
            cloned = speech.clone(samples, reference_text)
        return speech.check(replace(given, text=text, reference=None, voice=cloned))

    def clone(self, reference: Path, transcript: str | None = None, model: str | None = None) -> Voice:
        if transcript is not None and str(transcript).strip():
            checked_words(transcript, "transcript", MAX_TRANSCRIPT_CHARACTERS)
        samples = read_clip(reference)
        return self.choose(model, CLONE).clone(samples, transcript)

    @property
    def model(self) -> str:  # type: ignore[override]
        """The models that `weights` is true of."""
        alike = (name for name, speech in list(self._opened.items()) if speech.weights == self.weights)
        return ", ".join(map(self.label, alike)) if len(self.names) > 1 else self.names[0]

    @property
    def weights(self) -> str:  # type: ignore[override]
        return "trained" if any(speech.weights == "trained" for speech in self._opened.values()) else "seeded"

    def load(self) -> None:
        """Nothing is left to do: `request` has loaded the model that it chose."""

    def serving(self, request: SpeechRequest) -> Speech:
        opened = (speech for speech in list(self._opened.values()) if speech.model == request.model)
        return next(opened, None) or self.open(request.model)

    def offered(self) -> Sequence[Speech]:
        return [self.open(name) for name in self.names]

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> Engine:
        raise TypeError("A router has no engine of its own: start the model that `serving` returns.")

    def example(self) -> SpeechRequest:
        return self.open(self.names[0]).example()

    def gpu_seconds(self, request: SpeechRequest, options: Options) -> float:
        return self.serving(request).gpu_seconds(request, options)


def stand_in(name: str) -> str:
    """The seeded model with the shapes that a hub id suggests."""
    name = name.lower()
    mode = DESIGN if "voicedesign" in name else CLONE if "-base" in name else PRESET
    return ("seeded-1.7b" if "1.7b" in name or mode == DESIGN else "seeded") + _SUFFIXES[mode]
