"""Qwen3-TTS from the published layout, or with seeded random weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from zerostream.core.errors import CheckpointError
from zerostream.weights import generation, seeded
from zerostream.weights.checkpoints import Weights, read_json, reading
from zerostream.weights.hub import Source
from zerostream.workloads.speech.cloning.code_encoder import CodeEncoder
from zerostream.workloads.speech.cloning.speaker_encoder import SpeakerEncoder
from zerostream.workloads.speech.codec.model import Codec
from zerostream.workloads.speech.codec.shared import Codecs, SharedCodec
from zerostream.workloads.speech.config import CLONE, DESIGN, PRESET, CodecConfig, SpeechConfig
from zerostream.workloads.speech.model import SpeechNetwork

FAMILY = "Qwen/Qwen3-TTS-12Hz-"
REVISIONS = {
    f"{FAMILY}0.6B-CustomVoice": "85e237c12c027371202489a0ec509ded67b5e4b5",
    f"{FAMILY}1.7B-CustomVoice": "0c0e3051f131929182e2c023b9537f8b1c68adfe",
    f"{FAMILY}1.7B-VoiceDesign": "5ecdb67327fd37bb2e042aab12ff7391903235d3",
    f"{FAMILY}0.6B-Base": "5d83992436eae1d760afd27aff78a71d676296fc",
    f"{FAMILY}1.7B-Base": "fd4b254389122332181a7c3db7f27e918eec64e3",
}
CODEC_FOLDER = "speech_tokenizer"


@dataclass(frozen=True)
class Networks:
    model: SpeechNetwork
    shared: SharedCodec
    weights: str
    encoders: tuple[SpeakerEncoder, CodeEncoder] | None
    """Only a checkpoint that clones has them."""

    @property
    def codec(self) -> Codec:
        return self.shared.decoder


def read_config(folder: Path) -> SpeechConfig:
    config = read_json(folder / "config.json")
    if (kind := config.get("model_type")) != "qwen3_tts":
        raise CheckpointError(f"The architecture {kind!r} is not supported for speech (only qwen3_tts).")
    if (kind := config.get("tts_model_type")) not in (PRESET, DESIGN, CLONE):
        raise CheckpointError(f"This is a Qwen3-TTS {kind!r} checkpoint, not CustomVoice, VoiceDesign or Base.")
    with reading(folder / CODEC_FOLDER / "config.json"):
        CodecConfig.from_json(codec := read_json(folder / CODEC_FOLDER / "config.json"))
    with reading(folder / "config.json"):
        read = SpeechConfig.from_json(config, codec)
    with reading(path := folder / generation.FILE):
        talker = read_json(path) if path.exists() else {}
        predictor = {name: talker.get(f"subtalker_{name}") for name in ("temperature", "top_k", "top_p")}
        predictor["do_sample"] = talker.get("subtalker_dosample")
        return replace(
            read,
            sampling=generation.sampling(talker, read.sampling),
            predictor_sampling=generation.sampling(predictor, read.predictor_sampling),
            max_frames=generation.token_limit(talker, read.max_frames),
        )


def load_networks(config: SpeechConfig, source: Source | None, codecs: Codecs) -> Networks:
    with torch.device("meta"):
        model, speaker = SpeechNetwork(config), SpeakerEncoder(config.speaker_encoder)
    clones = config.mode == CLONE
    if source is None:
        for module in (model, speaker) if clones else (model,):
            seeded.on_host(module, module.checkpoint_layout())
        shared, random = codecs.get(config, None), True
    else:
        pinned = source.revision is not None and REVISIONS.get(source.name) == source.revision
        known = codecs.published() if pinned else None
        folder = source.fetch(["model*.safetensors" if known else "*.safetensors"])
        main = Weights(folder)
        main.fill(model, model.checkpoint_layout(), r"speaker_encoder\..*" if clones else "")
        if clones:
            main.fill(speaker, speaker.checkpoint_layout(), r"talker\..*")
        shared = known or codecs.get(config, folder / CODEC_FOLDER, pinned)
        random = main.seeded or shared.seeded
    encoders = (speaker.float(), shared.encoder(config.code_encoder)) if clones else None
    return Networks(model, shared, "seeded" if random else "trained", encoders)
