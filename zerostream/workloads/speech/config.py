"""The shapes and special ids of a Qwen3-TTS model. The defaults are those of 0.6B-CustomVoice."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from optim import DecoderConfig, Sampling
from zerostream.media.encoders import SAMPLE_RATE as SAMPLE_RATE

FRAME_SAMPLES = 1920
CODEBOOKS = 16

PRESET, DESIGN, CLONE = "custom_voice", "voice_design", "base"
"""Where a checkpoint's voices come from, in the words of its `tts_model_type`."""

# fmt: off
SPEAKERS = {
    "aiden": 2861, "dylan": 2878, "eric": 2875, "ono_anna": 2873, "ryan": 3061,
    "serena": 3066, "sohee": 2864, "uncle_fu": 3010, "vivian": 3065,
}
LANGUAGES = {
    "chinese": 2055, "english": 2050, "french": 2061, "german": 2053, "italian": 2070,
    "japanese": 2058, "korean": 2064, "portuguese": 2071, "russian": 2069, "spanish": 2054,
}
# fmt: on


@dataclass(frozen=True)
class Ids:
    im_start: int = 151644
    im_end: int = 151645
    text_pad: int = 151671
    text_bos: int = 151672
    text_eos: int = 151673
    pad: int = 2148
    bos: int = 2149
    eos: int = 2150
    think: int = 2154
    no_think: int = 2155
    think_bos: int = 2156
    think_eos: int = 2157


@dataclass(frozen=True)
class CodecConfig:
    codebook_size: int = 2048
    code_width: int = 512
    latent_width: int = 1024
    width: int = 512
    mlp_width: int = 1024
    layers: int = 8
    heads: int = 16
    head_dim: int = 64
    window: int = 72
    eps: float = 1e-5
    rope_theta: float = 1e4
    latent_strides: tuple[int, ...] = (2, 2)
    wave_width: int = 1536
    wave_strides: tuple[int, ...] = (8, 5, 4, 3)

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> CodecConfig:
        decoder = config["decoder_config"]
        return cls(
            codebook_size=decoder["codebook_size"],
            code_width=decoder["codebook_dim"],
            latent_width=decoder["latent_dim"],
            width=decoder["hidden_size"],
            mlp_width=decoder["intermediate_size"],
            layers=decoder["num_hidden_layers"],
            heads=decoder["num_attention_heads"],
            head_dim=decoder["head_dim"],
            window=decoder["sliding_window"],
            eps=decoder["rms_norm_eps"],
            rope_theta=decoder["rope_theta"],
            latent_strides=tuple(decoder["upsampling_ratios"]),
            wave_width=decoder["decoder_dim"],
            wave_strides=tuple(decoder["upsample_rates"]),
        )


@dataclass(frozen=True)
class CodeEncoderConfig:
    """The codec's encoder, in the published config's own names."""

    num_filters: int = 64
    upsampling_ratios: tuple[int, ...] = (8, 6, 5, 4)
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    rope_theta: float = 1e4
    codebook_size: int = 2048
    codebook_dim: int = 256


@dataclass(frozen=True)
class SpeakerEncoderConfig:
    """Likewise. The published config gives only `enc_dim`."""

    enc_dim: int = 1024
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_attention_channels: int = 128
    enc_se_channels: int = 128


def _known_fields(cls: Any, config: Mapping[str, Any]) -> Any:
    given = {each.name: config[each.name] for each in fields(cls) if each.name in config}
    return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in given.items()})


@dataclass(frozen=True)
class SpeechConfig:
    talker: DecoderConfig = field(default=DecoderConfig(28, 1024, 3072, 16, 8, 128))
    predictor: DecoderConfig = field(default=DecoderConfig(5, 1024, 3072, 16, 8, 128))
    codec: CodecConfig = CodecConfig()
    text_vocabulary: int = 151936
    text_width: int = 2048
    talker_vocabulary: int = 3072
    """The audio codes of codebook 0, then control ids, languages and speakers."""
    ids: Ids = Ids()
    speakers: Mapping[str, int] = field(default_factory=SPEAKERS.copy)
    languages: Mapping[str, int] = field(default_factory=LANGUAGES.copy)
    dialects: Mapping[str, int] = field(default_factory=lambda: {"eric": 2062, "dylan": 2074})
    """The language id that these speakers get for Chinese and Auto."""
    takes_instructions: bool = False
    mode: str = PRESET
    code_encoder: CodeEncoderConfig = CodeEncoderConfig()
    speaker_encoder: SpeakerEncoderConfig = SpeakerEncoderConfig()
    """Only a checkpoint that clones has one."""
    sampling: Sampling = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)  # noqa: RUF009
    predictor_sampling: Sampling = Sampling(temperature=0.9, top_k=50)  # noqa: RUF009
    max_frames: int = 8192
    """For one segment. These three are as published, for what `generation_config.json` leaves out."""

    @classmethod
    def from_json(cls, config: Mapping[str, Any], codec: Mapping[str, Any]) -> SpeechConfig:
        talker, mode = config["talker_config"], config["tts_model_type"]
        languages = {name.lower(): row for name, row in talker["codec_language_id"].items()}
        speakers, dialects = talker.get("spk_id") or {}, talker.get("spk_is_dialect") or {}
        for name, row in (*speakers.items(), *languages.items()):
            if not isinstance(row, int) or not 0 <= row < talker["vocab_size"]:
                raise ValueError(f"The id of {name!r} is {row!r}, which is not a row of the talker's table.")
        if mode == PRESET and not speakers:
            raise ValueError("A CustomVoice model needs at least one speaker in spk_id.")
        return cls(
            # The talker's three RoPE axes always carry the same position, which is ordinary RoPE.
            talker=DecoderConfig.from_transformers(talker, qk_norm=True),
            predictor=DecoderConfig.from_transformers(talker["code_predictor_config"], qk_norm=True),
            codec=CodecConfig.from_json(codec),
            text_vocabulary=talker["text_vocab_size"],
            text_width=talker["text_hidden_size"],
            talker_vocabulary=talker["vocab_size"],
            ids=Ids(
                *(config[f"{name}_token_id"] for name in ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")),
                *(
                    talker[f"codec_{name}_id"]
                    for name in ("pad", "bos", "eos_token", "think", "nothink", "think_bos", "think_eos")
                ),
            ),
            speakers={name.lower(): row for name, row in sorted(speakers.items())},
            languages={name: row for name, row in sorted(languages.items()) if "dialect" not in name},
            dialects={name.lower(): languages[said.lower()] for name, said in dialects.items() if said},
            takes_instructions=mode == DESIGN or (mode == PRESET and config["tts_model_size"] != "0b6"),
            mode=mode,
            code_encoder=_known_fields(CodeEncoderConfig, codec.get("encoder_config", {})),
            speaker_encoder=_known_fields(SpeakerEncoderConfig, config.get("speaker_encoder_config", {})),
        )


SEEDED = {
    "seeded": SpeechConfig(),
    "seeded-1.7b": SpeechConfig(
        talker=replace(SpeechConfig().talker, width=2048, mlp_width=6144), takes_instructions=True
    ),
    "seeded-tiny": SpeechConfig(
        talker=DecoderConfig(2, 64, 96, 4, 2, 16),
        predictor=DecoderConfig(3, 32, 48, 4, 2, 16),
        codec=CodecConfig(
            code_width=16, latent_width=32, width=32, mlp_width=48, layers=2, heads=2, head_dim=16, wave_width=64
        ),
        text_width=16,
        takes_instructions=True,
        code_encoder=CodeEncoderConfig(4, (8, 6, 5, 4), 32, 48, 2, 2, codebook_dim=8),
        speaker_encoder=SpeakerEncoderConfig(64, (16, 16, 16, 16, 48), 8, 8),
    ),
}


def _sibling(name: str, mode: str) -> SpeechConfig:
    config = SEEDED[name]
    encoder = replace(config.speaker_encoder, enc_dim=config.talker.width)
    return replace(
        config, mode=mode, speakers={}, dialects={}, takes_instructions=mode == DESIGN, speaker_encoder=encoder
    )


SEEDED |= {f"{name}-base": _sibling(name, CLONE) for name in SEEDED}
SEEDED |= {f"{name}-design": _sibling(name, DESIGN) for name in ("seeded-1.7b", "seeded-tiny")}
