"""The names that callers give to voices and speech models, as parameters of the speech workload."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from zerostream.core.errors import RequestError
from zerostream.frontends.http.errors import HttpError, invalid
from zerostream.workloads.speech.cloning.voice import read_voice
from zerostream.workloads.speech.config import CLONE, DESIGN
from zerostream.workloads.speech.router import Router

# fmt: off
STOCK_VOICES = {
    "alloy": "aiden", "ash": "ryan", "ballad": "ryan", "cedar": "aiden", "coral": "vivian", "echo": "aiden",
    "fable": "ryan", "marin": "serena", "nova": "vivian", "onyx": "uncle_fu", "sage": "serena", "shimmer": "sohee",
    "verse": "ryan",
    "hpp4j3vqnfwauoo0d1us": "serena",  # LiveKit's default for ElevenLabs
    "none": "aiden",  # Pipecat's
}
# fmt: on
STOCK_MODELS = ("tts-1", "gpt-", "eleven_")
"""How OpenAI's and ElevenLabs' names begin. Each means the first model that fits the request."""
DESIGNED = "design"
"""The voice that the instructions describe."""


class Voices:
    def __init__(self, workload: Any, folder: str | None) -> None:
        self.saved = saved_voices(folder)
        self.models: dict[str, Any] = {}
        """Each model's config, by its label."""
        self._routed = isinstance(workload, Router)
        if workload is not None:
            router = workload if self._routed else Router.of(workload)
            self.models = {router.label(name): router.open(name).config for name in router.names}
        if self.saved and not any(config.mode == CLONE for config in self.models.values()):
            raise RequestError("Saved voices need a Base speech model, and none is served.")

    @property
    def names(self) -> list[str]:
        configs = self.models.values()
        designed = [DESIGNED] * any(config.mode == DESIGN for config in configs)
        return list(dict.fromkeys([*self.saved, *(name for each in configs for name in each.speakers), *designed]))

    def parameters(self, voice: str | None, model: str | None) -> dict[str, Any]:
        label = self._label(model)
        named = {"model": label} if label and self._routed else {}
        if voice is None or _key(voice) in map(_key, self.names):
            chosen = voice and next(name for name in self.names if _key(name) == _key(voice))
        elif _key(voice) in STOCK_VOICES:
            # A fine-tuned or Base model lacks the table's speakers, and a client's default must work there too.
            configs = [self.models[label]] if label else self.models.values()
            offered = [name for config in configs for name in config.speakers]
            offered += self.saved if any(config.mode == CLONE for config in configs) else []
            usual = STOCK_VOICES[_key(voice)]
            chosen = usual if usual in offered else next(iter(offered), None)
        else:
            raise invalid("voice", f"Unknown voice {voice[:40]!r}: choose from {', '.join(self.names)}, or OpenAI's.")
        if chosen in self.saved:
            return {**named, "voice": self.saved[chosen]}
        return named if chosen in (None, DESIGNED) else {**named, "speaker": chosen}

    def _label(self, model: str | None) -> str | None:
        for label in self.models:
            if model and model.lower().rpartition("qwen3-tts-12hz-")[2] == label.lower():
                return label
        if model and not model.startswith(STOCK_MODELS):
            known = ", ".join(["tts-1", *self.models])
            raise HttpError(404, "model_not_found", f"Unknown model {model[:40]!r}: choose from {known}.", "model")
        return None


def saved_voices(folder: str | None) -> dict[str, Path]:
    """Each is read now, so that the operator hears of a damaged one, and not a caller."""
    if not folder:
        return {}
    files = sorted(Path(folder).expanduser().glob("[!.]*"))
    found = {file.stem: file for file in files if file.suffix.lower() == ".safetensors"}
    if not found:
        raise RequestError(f"There are no saved voices (.safetensors files) in {folder}.")
    for file in found.values():
        try:
            read_voice(file)
        except RequestError as error:
            raise RequestError(f"{file}: {error}") from error
    return found


def _key(name: str) -> str:
    return name.strip().lower().replace(" ", "_")
