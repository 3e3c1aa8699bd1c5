"""Run the official `qwen-tts` package as an oracle. It needs an environment of its own: see docs/development.md.

python -m tests.oracle.official fixtures             # rewrite tests/fixtures/
python -m tests.oracle.official speak FOLDER F.npz   # the cases that fit any checkpoint
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

from tests.oracle.cases import CASES, CODEC_FRAMES, FIXTURES, FRAMES, VOICE_CASES, clip, full_size_cases
from tests.oracle.checkpoint import voice_layout, write_checkpoint
from zerostream.workloads.speech.config import LANGUAGES, SPEAKERS
from zerostream.workloads.speech.prompt import load_encoder

# Only the 25 Hz tokenizer uses these.
sys.modules.update({name: MagicMock(__spec__=None) for name in ("sox",)})
import transformers.utils.import_utils  # noqa: E402, F401  (must see that torchaudio is absent)

sys.modules.update(
    {name: MagicMock() for name in ("torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi")}
)

from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration  # noqa: E402
from qwen_tts.core.models.configuration_qwen3_tts import Qwen3TTSSpeakerEncoderConfig  # noqa: E402
from qwen_tts.core.models.modeling_qwen3_tts import Qwen3TTSSpeakerEncoder  # noqa: E402
from qwen_tts.core.tokenizer_12hz.configuration_qwen3_tts_tokenizer_v2 import Qwen3TTSTokenizerV2Config  # noqa: E402
from qwen_tts.core.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2 import Qwen3TTSTokenizerV2Model  # noqa: E402

ROLE, CLOSE = [151644, 77091, 198], [151645, 198]


def stack(layers, width):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_code_groups": 16}
    return {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 48, "rope_theta": 1e6, **shape}


def tiny_layout(size):
    """The published model with narrow layers. As there, only the larger size projects into its predictor."""
    dialects = {"eric": "sichuan_dialect", "dylan": "beijing_dialect"}
    control = {"pad": 2148, "bos": 2149, "eos_token": 2150, "think": 2154, "nothink": 2155}
    talker = {
        **stack(2, 32 if size == "0b6" else 64),
        **{f"codec_{name}_id": value for name, value in {**control, "think_bos": 2156, "think_eos": 2157}.items()},
        "code_predictor_config": {**stack(3, 32), "vocab_size": 2048},
        "rope_scaling": {"interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
        "vocab_size": 3072,
        "text_vocab_size": 151936,
        "text_hidden_size": 16,
        "spk_id": SPEAKERS,
        "spk_is_dialect": {name: dialects.get(name, False) for name in SPEAKERS},
        "codec_language_id": {**LANGUAGES, "sichuan_dialect": 2062, "beijing_dialect": 2074},
    }
    text = {"im_start": 151644, "im_end": 151645, "tts_pad": 151671, "tts_bos": 151672, "tts_eos": 151673}
    config = {
        **{f"{name}_token_id": value for name, value in text.items()},
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": size,
        "tts_model_type": "custom_voice",
        "talker_config": talker,
    }
    decoder = {
        "codebook_size": 2048,
        "codebook_dim": 16,
        "latent_dim": 24,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "sliding_window": 72,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "num_quantizers": 16,
        "decoder_dim": 64,
        "upsampling_ratios": [2, 2],
        "upsample_rates": [8, 5, 4, 3],
    }
    encoder = {
        "hidden_size": 16,
        "num_filters": 4,
        "num_hidden_layers": 1,
        "intermediate_size": 16,
        "upsample_groups": 16,
    }
    encoder |= {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 16}
    codec = {"model_type": "qwen3_tts_tokenizer_12hz", "decoder_config": decoder, "encoder_config": encoder}

    def shapes(model):
        return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}

    def fresh(content):
        return json.loads(json.dumps(content))

    return {
        "config.json": config,
        "generation_config.json": {},
        "model.safetensors": shapes(Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**fresh(config)))),
        "speech_tokenizer/config.json": codec,
        "speech_tokenizer/preprocessor_config.json": {"feature_extractor_type": "EncodecFeatureExtractor"},
        "speech_tokenizer/model.safetensors": shapes(
            Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**fresh(codec)))
        ),
    }


def load(folder):
    return Qwen3TTSForConditionalGeneration.from_pretrained(str(folder), dtype=torch.float32)


def decode(model, codes):
    """Through `forward`, because the public `decode` works in overlapping pieces and is itself approximate."""
    return model.speech_tokenizer.model.decoder(codes.T[None]).flatten()


def clone(model, case):
    """What the official wrapper makes of a clip. It is given the closing silence, which is zerostream's addition."""
    in_context = "transcript" in case
    samples = np.pad(clip(case["seconds"]), (0, 12_000 * in_context))
    return {
        "ref_spk_embedding": [model.extract_speaker_embedding(samples, 24_000)],
        "ref_code": [model.speech_tokenizer.encode(samples, sr=24_000).audio_codes[0] if in_context else None],
        "x_vector_only_mode": [not in_context],
        "icl_mode": [in_context],
    }


def speak(model, folder, case, frames):
    encode, talker = load_encoder(folder), model.talker
    inputs, first, rest = [], [], []
    hooks = [
        talker.model.register_forward_pre_hook(lambda _, __, kw: inputs.append(kw["inputs_embeds"]), with_kwargs=True),
        talker.codec_head.register_forward_hook(lambda _, __, out: first.append(out[0, -1])),
        *(
            head.register_forward_hook(lambda _, __, out: rest.append(out[0, -1]))
            for head in talker.code_predictor.lm_head
        ),
    ]
    instruct, voice = case.get("instruct"), clone(model, case) if "seconds" in case else None
    (codes,), _ = model.generate(
        input_ids=[torch.tensor([ROLE + encode(case["text"]) + CLOSE + ROLE])],
        instruct_ids=[torch.tensor([[151644, 872, 198, *encode(instruct), *CLOSE]]) if instruct else None],
        ref_ids=[torch.tensor([ROLE + encode(case.get("transcript", "")) + CLOSE])],
        voice_clone_prompt=voice,
        languages=[case.get("language", "auto")],
        speakers=[case.get("speaker")],
        non_streaming_mode=not case.get("stream_text"),
        do_sample=False,
        subtalker_dosample=False,
        max_new_tokens=frames + 1,
    )
    for hook in hooks:
        hook.remove()
    reference = voice["ref_code"][0] if "transcript" in case else codes[:0]
    return {
        "reference": reference,
        "prefill": inputs[0][0],
        "codes": codes,
        "first_logits": torch.stack(first[:frames])[:, ::16],
        "rest_logits": torch.stack(rest).view(frames, 15, -1)[..., ::64],
        "audio": decode(model, torch.cat((reference, codes)))[len(reference) * 1920 :],
    }


def write_fixtures():
    for size, cases in CASES.items():
        layout, arrays = tiny_layout(size), {}
        with tempfile.TemporaryDirectory() as temporary:
            folder = write_checkpoint(Path(temporary), layout)
            model = load(folder)
            for name, case in cases.items():
                spoken = speak(model, folder, case, FRAMES)
                arrays |= {f"{name}.{key}": value for key, value in {**spoken, "audio": spoken["audio"][::7]}.items()}
            codes = torch.randint(2048, (CODEC_FRAMES, 16), generator=torch.Generator().manual_seed(0))
            arrays |= {"codec.codes": codes, "codec.audio": decode(model, codes)[::37]}
        (FIXTURES / f"qwen3-tts-{size}.json").write_text(json.dumps(layout, separators=(",", ":")) + "\n")
        np.savez_compressed(FIXTURES / f"qwen3-tts-{size}.npz", **{key: value.numpy() for key, value in arrays.items()})


def write_voice_fixtures():
    config = {"enc_dim": 32, "enc_channels": [16, 16, 16, 16, 48], "enc_attention_channels": 8, "enc_se_channels": 12}
    tensors = Qwen3TTSSpeakerEncoder(Qwen3TTSSpeakerEncoderConfig(**config)).state_dict()
    shapes = {f"speaker_encoder.{name}": list(tensor.shape) for name, tensor in tensors.items()}
    content = json.dumps({"config": config, "shapes": shapes}, separators=(",", ":"))
    (FIXTURES / "qwen3-tts-speaker-encoder.json").write_text(content + "\n")
    for kind, cases in VOICE_CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = write_checkpoint(Path(temporary), voice_layout(kind))
            np.savez_compressed(FIXTURES / f"qwen3-tts-{kind}.npz", **speak_all(folder, cases, FRAMES, stride=7))


def speak_all(folder, cases, frames, stride):
    model, arrays = load(folder), {}
    for name, case in cases.items():
        spoken = speak(model, folder, case, frames)
        spoken["audio"] = spoken["audio"][::stride]
        arrays |= {f"{name}.{key}": value.numpy() for key, value in spoken.items()}
    return arrays


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1] == "fixtures":
        write_fixtures()
        write_voice_fixtures()
    else:
        source = Path(sys.argv[2])
        kind = json.loads((source / "config.json").read_text())["tts_model_type"]
        np.savez(sys.argv[3], **speak_all(source, full_size_cases(kind), 12, stride=1))
