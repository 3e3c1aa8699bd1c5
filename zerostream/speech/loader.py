"""Qwen3-TTS from the published layout, or with seeded random weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from zerostream import seeded
from zerostream.checkpoints import Source, Weights, fill, read_json
from zerostream.errors import CheckpointError
from zerostream.speech.codec import UNUSED_TENSORS, Codec
from zerostream.speech.config import SpeechConfig
from zerostream.speech.model import SpeechModel

REVISIONS = {
    "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": "85e237c12c027371202489a0ec509ded67b5e4b5",
    "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice": "0c0e3051f131929182e2c023b9537f8b1c68adfe",
}
CODEC_FOLDER = "speech_tokenizer"


@dataclass(frozen=True)
class Networks:
    model: SpeechModel
    codec: Codec
    weights: str


def read_config(folder: Path) -> SpeechConfig:
    config = read_json(folder / "config.json")
    if (kind := config.get("model_type")) != "qwen3_tts":
        raise CheckpointError(f"The architecture {kind!r} is not supported for speech (only qwen3_tts).")
    if (kind := config.get("tts_model_type")) != "custom_voice":
        raise CheckpointError(f"This is a Qwen3-TTS {kind!r} checkpoint; only CustomVoice is supported.")
    try:
        return SpeechConfig.from_json(config, read_json(folder / CODEC_FOLDER / "config.json"))
    except KeyError as error:
        raise CheckpointError(f"A config.json in {folder} lacks the field {error}.") from error
    except ValueError as error:
        raise CheckpointError(str(error)) from error


def load_networks(config: SpeechConfig, source: Source | None) -> Networks:
    with torch.device("meta"):
        model, codec = SpeechModel(config), Codec(config.codec)
    if source is None:
        fill(model, model.checkpoint_layout(), seeded.tensor)
        fill(codec, codec.checkpoint_layout(), partial(seeded.tensor, dtype=torch.float32))
        return Networks(model, codec, "seeded")
    folder = source.fetch(["*.safetensors"])
    main, sound = Weights(folder), Weights(folder / CODEC_FOLDER)
    main.fill(model, model.checkpoint_layout())
    sound.fill(codec, codec.checkpoint_layout(), UNUSED_TENSORS)
    return Networks(model, codec, "seeded" if main.seeded or sound.seeded else "trained")
