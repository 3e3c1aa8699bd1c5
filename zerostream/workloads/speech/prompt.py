"""From words to the rows that the talker is primed with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from zerostream.core.errors import CheckpointError
from zerostream.workloads.speech.config import Ids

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
    """Each row is a text id and a codec id, whose embeddings are added.

    Where the codec id is SILENT, a cloned voice's embedding goes into `speaker_row`, and the frames of a reference
    into the last rows.
    """

    text_ids: tuple[int, ...]
    codec_ids: tuple[int, ...]
    speaker_row: int
    queue: tuple[int, ...] = ()
    """Text that is fed one id a frame, after the rows."""

    def __len__(self) -> int:
        return len(self.text_ids)


@dataclass(frozen=True)
class Direction:
    """Who speaks, and how. It opens the prompt of every segment."""

    ids: Ids
    speaker: int | None
    """A preset's row, SILENT for a cloned voice, or None for a designed one, which has no speaker row."""
    language: int | None
    """None is Auto."""
    instruction: tuple[int, ...] = ()
    stream_text: bool = False
    """Feed the text alongside the frames. Otherwise all of it goes in before the first frame."""

    def prompt(self, text: Sequence[int], transcript: Sequence[int] = (), frames: int = 0) -> Prompt:
        """The rows for `text`, to be spoken after `frames` frames of a reference that say `transcript`."""
        ids = self.ids
        asked = [ids.im_start, USER, NEWLINE, *self.instruction, ids.im_end, NEWLINE] if self.instruction else []
        if self.language is None:
            tag = [ids.no_think, ids.think_bos, ids.think_eos]
        else:
            tag = [ids.think, ids.think_bos, self.language, ids.think_eos]
        rows = [(token, SILENT) for token in (*asked, ids.im_start, ASSISTANT, NEWLINE)]
        rows += [(ids.text_pad, code) for code in tag]
        speaker_row = len(rows)
        if self.speaker is not None:
            rows.append((ids.text_pad, self.speaker))
        rows.append((ids.text_bos, ids.pad))

        words, sounds = [*transcript, *text, ids.text_eos], [ids.bos, *[SILENT] * frames]
        if not self.stream_text:
            rows += [(token, ids.pad) for token in words]
            words = []
        rows += zip(chain(words, repeat(ids.text_pad)), sounds, strict=False)
        text_ids, codec_ids = zip(*rows, strict=True)
        return Prompt(text_ids, codec_ids, speaker_row, tuple(words[len(sounds) :]))
