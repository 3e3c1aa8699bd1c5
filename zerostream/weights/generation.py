"""A checkpoint's `generation_config.json`: what it says is used, or refused by name."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from optim import Sampling
from zerostream.weights.checkpoints import read_json

FILE = "generation_config.json"

# The settings that change what transformers generates and that no engine here has, with the value that turns each off.
NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
}


def read(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The settings, and where they are from: older checkpoints keep them in `config.json`."""
    path = folder / FILE if (folder / FILE).exists() else folder / "config.json"
    return path, read_json(path)


def refuse_unsupported(settings: Mapping[str, Any], supported: Container[str] = ()) -> None:
    for name, neutral in NEUTRAL.items():
        if name not in supported and settings.get(name) not in (None, [], neutral):
            raise ValueError(f"The setting {name} is not supported. Remove it to run without it.")


def sampling(settings: Mapping[str, Any], defaults: Sampling) -> Sampling:
    """`defaults`, for whatever `settings` leave out."""
    given = {each.name: settings[each.name] for each in fields(Sampling) if settings.get(each.name) is not None}
    for name, value in given.items():
        if not isinstance(value, int | float):
            raise ValueError(f"{name} must be a number, not {value!r}.")
    if settings.get("do_sample") not in (None, True, False):
        raise ValueError(f"do_sample must be true or false, not {settings['do_sample']!r}.")
    return replace(defaults, **{**given, "temperature": 0.0} if settings.get("do_sample") is False else given)


def token_limit(settings: Mapping[str, Any], default: int) -> int:
    limit = settings.get("max_new_tokens")
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise ValueError(f"max_new_tokens must be a whole number above 0, not {limit!r}.")
    return limit or default


def listed(value: Any) -> tuple[Any, ...]:
    """A setting that may be absent, one value or a list."""
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)
