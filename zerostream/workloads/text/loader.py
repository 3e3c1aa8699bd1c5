"""A Llama- or Qwen3-shaped checkpoint in the transformers layout, or seeded random weights."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch

from optim import DecoderConfig, Sampling
from zerostream.core.errors import CheckpointError
from zerostream.weights import seeded
from zerostream.weights.checkpoints import Weights, fill, read_json
from zerostream.weights.hub import Source
from zerostream.workloads.text.model import MAX_CAPACITY, TextConfig, TextModel

REVISIONS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
    "*.model",
]
ARCHITECTURES = ("llama", "qwen3")

# Some checkpoints store their tied head, or their RoPE frequencies, a second time.
UNUSED_TENSORS = r"lm_head\.weight|.*\.rotary_emb\.inv_freq"


def read_config(folder: Path) -> TextConfig:
    config = read_json(folder / "config.json")
    if (kind := config.get("model_type")) not in ARCHITECTURES:
        classes = "".join(f" ({name})" for name in config.get("architectures") or ())
        raise CheckpointError(f"The architecture {kind!r}{classes} is not supported for text (only llama and qwen3).")
    if config.get("quantization_config"):
        raise CheckpointError("This checkpoint is quantised: use its BF16 original, and the fp8 switch.")
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    ends = generation.get("eos_token_id", config.get("eos_token_id"))
    try:
        return TextConfig(
            decoder=DecoderConfig.from_transformers(config, qk_norm=kind == "qwen3"),
            vocabulary=config["vocab_size"],
            tied=config.get("tie_word_embeddings", False),
            capacity=min(MAX_CAPACITY, config.get("max_position_embeddings", MAX_CAPACITY)),
            end_tokens=(ends,) if isinstance(ends, int) else tuple(ends or ()),
            sampling=replace(
                TextConfig.sampling,
                **{
                    name: generation[name] for name in Sampling.__dataclass_fields__ if generation.get(name) is not None
                },
            ),
        )
    except KeyError as error:
        raise CheckpointError(f"{folder / 'config.json'} lacks the field {error}.") from error
    except ValueError as error:
        raise CheckpointError(str(error)) from error


def load_network(config: TextConfig, source: Source | None) -> tuple[TextModel, str]:
    """The model, and whether its weights are `trained` or `seeded`."""
    with torch.device("meta"):
        model = TextModel(config)
    if source is None:
        return fill(model, model.checkpoint_layout(), seeded.tensor), "seeded"
    weights = Weights(source.fetch(["model*.safetensors", "model.safetensors.index.json"]))
    return weights.fill(model, model.checkpoint_layout(), UNUSED_TENSORS), "seeded" if weights.seeded else "trained"
