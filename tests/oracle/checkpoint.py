"""Write a tiny checkpoint in the published layout. The tests and the official package both read the result."""

import json
import re

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.oracle.cases import FIXTURES
from zerostream.weights import seeded


def voice_layout(kind):
    """The tiny VoiceDesign or Base layout: a CustomVoice one with no presets and, for Base, a speaker encoder."""
    layout = json.loads((FIXTURES / f"qwen3-tts-{'0b6' if kind == 'base' else '1b7'}.json").read_text())
    config, talker = layout["config.json"], layout["config.json"]["talker_config"]
    languages = {name: row for name, row in talker["codec_language_id"].items() if "dialect" not in name}
    talker |= {"spk_id": {}, "spk_is_dialect": {}, "codec_language_id": languages}
    config["tts_model_type"] = kind
    if kind == "base":
        speaker = json.loads((FIXTURES / "qwen3-tts-speaker-encoder.json").read_text())
        config["speaker_encoder_config"] = speaker["config"]
        layout["model.safetensors"] |= speaker["shapes"]
    return layout


def write_checkpoint(folder, layout, metadata=None):
    """`layout` maps each file to its JSON content or, for weights, to each tensor's shape."""
    for name, content in layout.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
        else:
            dtype = torch.float32 if path.parent != folder else torch.bfloat16
            tensors = {key: seeded.tensor(key, tuple(shape), dtype) for key, shape in content.items()}
            # At these widths the encoder's biases would drown its input, and every frame would get the same codes.
            tensors |= {
                key: value * 3 for key, value in tensors.items() if re.match(r"encoder\.encoder\..*weight", key)
            }
            save_file(tensors, path, metadata={"format": "pt", **(metadata or {})})
    # One token for each byte.
    (folder / "vocab.json").write_text(
        json.dumps({char: index for index, char in enumerate(sorted(ByteLevel.alphabet()))})
    )
    (folder / "merges.txt").write_text("")
    return folder
