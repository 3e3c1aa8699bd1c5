"""A Llama, Mistral, Qwen2 or Qwen3 checkpoint in the transformers layout, or seeded random weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from optim import DecoderConfig, Sampling
from optim.layers.decoder import ARCHITECTURES
from zerostream.core.errors import CheckpointError
from zerostream.weights import generation, seeded
from zerostream.weights.checkpoints import Weights, read_json, reading
from zerostream.weights.hub import Source
from zerostream.workloads.text.chat import TemplateChat
from zerostream.workloads.text.model import MAX_CAPACITY, SINGLE_CAPACITY, TextConfig, TextNetwork
from zerostream.workloads.text.parameters import DEFAULT_MAX_TOKENS

REVISIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674",
}
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
    "*.model",
]

# Some checkpoints store their tied head, or their RoPE frequencies, a second time.
UNUSED_TENSORS = r"lm_head\.weight|.*\.rotary_emb\.inv_freq"


@dataclass(frozen=True)
class Limits:
    """Where a reply stops, unless its request says otherwise."""

    max_tokens: int = DEFAULT_MAX_TOKENS
    stop: tuple[str, ...] = ()


def read_folder(folder: Path) -> tuple[TextConfig, TemplateChat, Limits]:
    """Everything but the weights."""
    config, chat = read_config(folder), TemplateChat(folder, _model_config(folder))
    # A chat model made from a base model often keeps the base's end token, and never draws it.
    ends = {*config.end_tokens, *generation.listed(chat.end_token)}
    if strays := [token for token in ends if not isinstance(token, int) or not 0 <= token < config.vocabulary]:
        raise CheckpointError(f"The end token {strays[0]!r} of {folder} is not among its {config.vocabulary:,} tokens.")
    path, settings = generation.read(folder)
    with reading(path):
        stop = generation.listed(settings.get("stop_strings"))
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError("stop_strings must be strings, none of them empty.")
        limits = Limits(generation.token_limit(settings, DEFAULT_MAX_TOKENS), stop)
    return replace(config, end_tokens=tuple(sorted(ends))), chat, limits


def _model_config(folder: Path) -> Any:
    """transformers checks each field's type, and knows each architecture's defaults."""
    from transformers import AutoConfig

    written = read_json(folder / "config.json")
    if (kind := written.get("model_type")) not in ARCHITECTURES:
        classes = "".join(f" ({name})" for name in written.get("architectures") or ())
        known = ", ".join(ARCHITECTURES)
        raise CheckpointError(f"The architecture {kind!r}{classes} is not supported for text (only {known}).")
    if written.get("quantization_config"):
        raise CheckpointError("This checkpoint is quantised: use its BF16 original, and the fp8 switch.")
    with reading(folder / "config.json"):
        positions = written.get("max_position_embeddings") or SINGLE_CAPACITY
        return AutoConfig.for_model(**{**written, "max_position_embeddings": positions})


def read_config(folder: Path) -> TextConfig:
    config = _model_config(folder)
    with reading(folder / "config.json"):
        decoder = DecoderConfig.from_transformers(config.to_dict())
    path, settings = generation.read(folder)
    with reading(path):
        generation.refuse_unsupported(settings)
        # A checkpoint that says how to decode gets transformers' values for the rest, and any other gets ours.
        defaults = TextConfig.sampling if settings.get("do_sample") is None else Sampling(top_k=50)
        ends = settings.get("eos_token_id")
        return TextConfig(
            decoder=decoder,
            vocabulary=config.vocab_size,
            tied=config.tie_word_embeddings,
            capacity=min(MAX_CAPACITY, config.max_position_embeddings),
            end_tokens=generation.listed(
                read_json(folder / "config.json").get("eos_token_id") if ends is None else ends
            ),
            sampling=generation.sampling(settings, defaults),
        )


def load_network(config: TextConfig, source: Source | None) -> tuple[TextNetwork, str]:
    """The model, and whether its weights are `trained` or `seeded`."""
    weights = Weights(source.fetch(["model*.safetensors", "model.safetensors.index.json"])) if source else None
    if weights and config.tied and weights.differ("lm_head.weight", "model.embed_tokens.weight"):
        config = replace(config, tied=False)  # a fine-tune that trained its head, which transformers then keeps
    with torch.device("meta"):
        model = TextNetwork(config)
    if weights is None:
        return seeded.on_host(model, model.checkpoint_layout()), "seeded"
    return weights.fill(model, model.checkpoint_layout(), UNUSED_TENSORS), "seeded" if weights.seeded else "trained"
