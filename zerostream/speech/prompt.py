"""From words to the rows that the talker is primed with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from zerostream.errors import CheckpointError
from zerostream.speech.config import Ids

Encoder = Callable[[str], list[int]]

SILENT = -1
"""In place of a codec id: the row has only its text side."""

USER, ASSISTANT, NEWLINE = 872, 77091, 198
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_encoder(folder: Path) -> Encoder:
    """Qwen2's BPE without its control tokens, so that `<|im_end|>` in a user's text can only be text."""
    try:
        tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"vocab.json and merges.txt in {folder} cannot be read: {error}.") from error
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN2_SPLIT), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return lambda text: tokenizer.encode(text).ids


@dataclass(frozen=True)
class Prompt:
    """Each row is a text id and a codec id, whose embeddings are added."""

    text_ids: tuple[int, ...]
    codec_ids: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.text_ids)


def build_prompt(
    ids: Ids, text: Sequence[int], speaker: int, language: int | None, instruction: Sequence[int] = ()
) -> Prompt:
    """The whole text goes in before the first frame. `language` None is Auto."""
    asked = [ids.im_start, USER, NEWLINE, *instruction, ids.im_end, NEWLINE] if instruction else []
    if language is None:
        tag = [ids.no_think, ids.think_bos, ids.think_eos]
    else:
        tag = [ids.think, ids.think_bos, language, ids.think_eos]
    rows = [
        *((token, SILENT) for token in (*asked, ids.im_start, ASSISTANT, NEWLINE)),
        *((ids.text_pad, code) for code in (*tag, speaker)),
        *((token, ids.pad) for token in (ids.text_bos, *text, ids.text_eos)),
        (ids.text_pad, ids.bos),
    ]
    return Prompt(*zip(*rows, strict=True))
