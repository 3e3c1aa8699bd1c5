"""A Whisper checkpoint in the transformers layout, or seeded random weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from zerostream.core.errors import CheckpointError
from zerostream.weights import generation, seeded
from zerostream.weights.checkpoints import Weights, fill, read_json, reading, renamed
from zerostream.weights.hub import Source
from zerostream.workloads.transcription.features import WINDOW_FRAMES
from zerostream.workloads.transcription.model import Whisper
from zerostream.workloads.transcription.vocabulary import TASKS, TIMESTAMPS, Vocabulary

REVISIONS = {
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "openai/whisper-base": "e37978b90ca9030d5170a5c07aadb050351a65bb",
    "openai/whisper-small": "973afd24965f72e36ca33b3055d56a652f456b4d",
    "openai/whisper-large-v3-turbo": "41f01f3fe87f28c78e2fbf8b568835947dd65ed9",
}
SMALL_FILES = ["*.json", "*.txt"]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]
HEAD, TABLE = "proj_out.weight", "model.decoder.embed_tokens.weight"


def _shapes(layers: int, width: int, heads: int, vocabulary: int = 51865) -> dict[str, Any]:
    each = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in each.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    return {"d_model": width, "vocab_size": vocabulary, **halves, **tokens}


SEEDED = {"seeded": _shapes(12, 768, 12), "seeded-tiny": _shapes(2, 32, 2, 4096)}
"""`seeded` has the shapes of whisper-small, and `seeded-turbo` those of whisper-large-v3-turbo."""
SEEDED["seeded-turbo"] = {**_shapes(32, 1280, 20, 51866), "decoder_layers": 4, "num_mel_bins": 128}
SEEDED["seeded-1.7b"] = SEEDED["seeded"]  # so that one `--model` can name every tab's


def read_config(folder: Path) -> Any:
    from transformers import WhisperConfig

    written = read_json(path := folder / "config.json")
    if (kind := written.get("model_type")) != "whisper":
        raise CheckpointError(f"The architecture {kind!r} is not supported for transcription (only whisper).")
    if written.get("quantization_config"):
        raise CheckpointError("This checkpoint is quantised: use its original, and the fp8 switch.")
    with reading(path):
        config = WhisperConfig(**written)
        for name, only in (("activation_function", "gelu"), ("max_source_positions", WINDOW_FRAMES // 2)):
            if getattr(config, name) != only:
                raise ValueError(f"{name} is {getattr(config, name)!r}, and only {only!r} is supported.")
    return config


def read_vocabulary(folder: Path, config: Any) -> tuple[Vocabulary, dict[str, str]]:
    """And the British spellings that the checkpoint lists, for the word error rate."""
    from transformers import WhisperTokenizer
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    with reading(folder / "tokenizer.json"):
        tokenizer = WhisperTokenizer.from_pretrained(folder)
        backend, ids = tokenizer.backend_tokenizer, tokenizer.get_added_vocab()
        end, start, previous, last = (
            ids[f"<|{name}|>"] for name in ("endoftext", "startoftranscript", "startofprev", "notimestamps")
        )
        if last + 1 + TIMESTAMPS != config.vocab_size:
            raise ValueError(f"It is not the tokenizer of a model with {config.vocab_size:,} tokens.")

    def encode(text: str) -> list[int]:
        pieces = backend.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for piece, _ in pieces for token in backend.model.tokenize(piece)]

    path, settings = generation.read(folder)
    with reading(path):
        # Every window opens with a timestamp, so the tokens that may not begin one never could.
        generation.refuse_unsupported(settings, ("suppress_tokens", "begin_suppress_tokens"))
        if settings.get("do_sample") or settings.get("repetition_penalty") not in (None, 1):
            raise ValueError("do_sample and repetition_penalty are not supported for Whisper. Remove them.")
        multilingual = settings.get("is_multilingual", config.vocab_size >= 51865)
        languages = {code: ids[f"<|{code}|>"] for code in LANGUAGES if multilingual and f"<|{code}|>" in ids}
        # A fine-tune names its language in one of two ways.
        forced = dict(settings.get("forced_decoder_ids") or ())
        named = (settings.get("language") or "").strip("<|>").lower()
        token = languages[TO_LANGUAGE_CODE.get(named, named)] if named and languages else forced.get(1)
        # Turbo and the distilled models, which kept only a few of the decoder's layers, were trained on transcripts.
        tasks = TASKS if languages and config.decoder_layers >= config.encoder_layers else TASKS[:1]
        latest = settings.get("max_initial_timestamp_index")
        vocabulary = Vocabulary(
            *(encode, lambda tokens: backend.decode(list(tokens)), end, start, previous),
            tasks={task: ids[f"<|{task}|>"] for task in (settings.get("task") or "transcribe", *tasks)},
            first_timestamp=last + 1,
            languages=languages,
            default_language=next((code for code in languages if languages[code] == token), None),
            suppressed=tuple(each for each in settings.get("suppress_tokens") or () if 0 <= each < end),
            latest_start=TIMESTAMPS if latest is None else latest,
            capacity=config.max_target_positions,
        )
    return vocabulary, tokenizer.english_spelling_normalizer or {}


def load_stock(config: Any, source: Source | None) -> tuple[Any, str]:
    """transformers' model, and whether its weights are `trained` or `seeded`."""
    from transformers import WhisperForConditionalGeneration

    weights = Weights(source.fetch(WEIGHT_FILES)) if source else None
    if weights and weights.differ(HEAD, TABLE):
        config.tie_word_embeddings = False
    with torch.device("meta"):
        stock = WhisperForConditionalGeneration(config)
    layout = renamed(stock, lambda name: TABLE if name == HEAD and config.tie_word_embeddings else name)
    if weights is None:
        return fill(stock, layout, seeded.tensor), "seeded"
    return weights.fill(stock, layout, HEAD), "seeded" if weights.seeded else "trained"


def load_network(config: Any, source: Source | None) -> tuple[Whisper, str]:
    stock, weights = load_stock(config, source)
    return Whisper(stock, alignment_heads(config, source)), weights


def alignment_heads(config: Any, source: Source | None) -> dict[int, list[int]]:
    """By layer. Where a checkpoint names none that it has, they are all those of its later half, as for OpenAI."""
    layers, heads = range(config.decoder_layers), range(config.decoder_attention_heads)
    named = generation.read(source.fetch(SMALL_FILES))[1].get("alignment_heads") if source else None
    known = [[layer, head] for layer in layers for head in heads]
    if not isinstance(named, list) or not named or any(pair not in known for pair in named):
        named = [pair for pair in known if pair[0] >= len(layers) // 2]
    return {layer: chosen for layer in layers if (chosen := [head for at, head in named if at == layer])}
