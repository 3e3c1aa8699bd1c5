"""From a user's message to token ids, and from token ids back to text."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from optim.measure.tally import summary
from zerostream.core.errors import CheckpointError
from zerostream.weights import seeded

_SLOT = "\ue000message\ue000"


class Chat(Protocol):
    @property
    def end_token(self) -> int | None: ...

    def encode(self, message: str) -> list[int]:
        """The prompt for a conversation of one message, ending where the reply starts."""

    def decode(self, tokens: Sequence[int]) -> str: ...

    def decoder(self) -> Callable[[int], str]:
        """For one reply: takes each token and gives the text that it completes, which may be none."""


class TemplateChat:
    """The checkpoint's own tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises nothing narrower
            raise CheckpointError(f"The tokenizer in {folder} cannot be read ({summary(error)}).") from error
        if not self._tokenizer.chat_template:
            raise CheckpointError(f"The tokenizer in {folder} has no chat template: use a chat (instruct) model.")
        self._backend: Tokenizer = self._tokenizer.backend_tokenizer
        self._controls = list(self._tokenizer.get_added_vocab())
        self.end_token: int | None = self._tokenizer.eos_token_id

    def encode(self, message: str) -> list[int]:
        if not any(control in message for control in self._controls):
            return _ids(self._backend, self._render(message))
        # The message spells a control token, so it is tokenised apart, by a tokenizer that knows none.
        before, _, after = self._render(_SLOT).partition(_SLOT)
        return _ids(self._backend, before) + _ids(self._plain, message) + _ids(self._backend, after)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=True)

    def decoder(self) -> Callable[[int], str]:
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._backend, token) or ""

    def _render(self, message: str) -> str:
        conversation = [{"role": "user", "content": message}]
        return self._tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)

    @cached_property
    def _plain(self) -> Tokenizer:
        return Tokenizer.from_str(json.dumps({**json.loads(self._backend.to_str()), "added_tokens": []}))


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


class SeededChat:
    """For random weights, which have no tokenizer."""

    end_token = None

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def encode(self, message: str) -> list[int]:
        return seeded.encode(message, self._vocabulary)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(seeded.spell, tokens))

    def decoder(self) -> Callable[[int], str]:
        return seeded.spell
