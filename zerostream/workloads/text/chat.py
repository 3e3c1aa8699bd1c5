"""From a conversation to token ids, and from token ids back to text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from optim.measure.tally import summary
from zerostream.core.errors import CheckpointError, RequestError
from zerostream.weights import seeded

Conversation = str | Sequence[Mapping[str, str]]
"""Messages, each with a `role` and a `content`. A string is one message from the user."""

_SLOT = "\ue000message\ue000"
_BREAK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use
_MARKUP = re.compile(r"<.+>|\[.+\]")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Chat(Protocol):
    @property
    def end_token(self) -> int | None:
        """The token that ends the model's turn."""

    @property
    def thinks(self) -> bool:
        """Whether thinking can be turned on and off."""

    def encode(self, message: Conversation, think: bool = False) -> list[int]:
        """The prompt for a conversation, ending where the reply starts."""

    def decode(self, tokens: Sequence[int]) -> str: ...

    def decoder(self) -> Callable[[int], str]:
        """For one reply: takes each token and gives the text that it settles, which may be none."""


class TemplateChat:
    """The checkpoint's own tokenizer and chat template."""

    def __init__(self, folder: Path, config: Any = None) -> None:
        """`config` is the model's, as transformers has it, which would otherwise be read from `folder`."""
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            self._backend: Tokenizer = self._tokenizer.backend_tokenizer
        except Exception as error:  # tokenizers raises nothing narrower
            raise CheckpointError(f"The tokenizer in {folder} cannot be read ({summary(error)}).") from error
        if not self._tokenizer.chat_template:
            raise CheckpointError(f"The tokenizer in {folder} has no chat template: use a chat (instruct) model.")
        # A tokenizer saved after training keeps that run's settings, which transformers clears on every call.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._silent = {number for number, token in added.items() if token.special}
        # Some, such as Qwen's <think> and <tool_call>, are not marked as special.
        marked = {number for number, token in added.items() if _MARKUP.fullmatch(token.content)}
        self._controls = {number: added[number].content for number in self._silent | marked}
        try:
            if _SLOT not in self._render(_messages(_SLOT)):
                raise ValueError("it leaves the user's message out")
        except Exception as error:  # a template is a program, and may raise anything
            raise CheckpointError(f"The chat template in {folder} does not work ({summary(error)}).") from error
        self._template: str = self._tokenizer.get_chat_template()
        self.thinks = "enable_thinking" in self._template
        self.end_token = self._turn_end()

    def encode(self, message: Conversation, think: bool = False) -> list[int]:
        messages, tokenizer = [self._without_thoughts(each) for each in _messages(message)], self._backend
        if self._controls.keys() & _ids(tokenizer, "".join(each["content"] for each in messages)):
            breaks = {ord(control[0]): control[0] + _BREAK for control in self._controls.values()}
            messages = [{**each, "content": each["content"].translate(breaks)} for each in messages]
            tokenizer = self._mending
        try:
            prompt = self._render(messages, think)
        except Exception as error:
            raise RequestError(f"This model's chat template refuses the conversation ({summary(error)}).") from error
        return _ids(tokenizer, prompt)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=True)

    def decoder(self) -> Callable[[int], str]:
        stream, held = DecodeStream(skip_special_tokens=True), list[int]()

        def step(token: int) -> str:
            if token in self._silent or (spelling := self._backend.id_to_token(token)) is None:
                return ""
            held.append(token)
            # A run of fallback bytes is decoded as one, and a bad byte spoils all of it. So it waits for its end.
            if _BYTE.fullmatch(spelling):
                return ""
            text = stream.step(self._backend, held)
            held.clear()
            return text or ""

        return step

    def _render(self, messages: Sequence[Mapping[str, str]], think: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True, enable_thinking=think
        )

    def _turn_end(self) -> int | None:
        """The control token that the template puts after a reply, or else the tokenizer's own end token."""
        turns = [*_messages("Hi"), {"role": "assistant", "content": _SLOT}, *_messages("Hi")]
        try:
            after = self._render(turns).partition(_SLOT)[2].lstrip()
        except Exception:  # it knows one turn only, and `encode` says so to whoever sends more
            after = ""
        found = [number for number, control in self._controls.items() if after.startswith(control)]
        return max(found, key=lambda number: len(self._controls[number]), default=self._tokenizer.eos_token_id)

    def _without_thoughts(self, message: Mapping[str, str]) -> Mapping[str, str]:
        """The template would drop an earlier reply's thinking itself, but cannot once the tags are broken."""
        if message["role"] != "assistant" or "</think>" not in self._template or "</think>" not in message["content"]:
            return message
        return {**message, "content": message["content"].rpartition("</think>")[2].lstrip("\n")}

    @cached_property
    def _mending(self) -> Tokenizer:
        """Finds the control tokens, and only then takes out the breaks: so one that a message spells stays text."""
        parts = json.loads(self._backend.to_str())
        mend = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        parts["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [parts["normalizer"]])]}
        for token in parts["added_tokens"]:
            token["normalized"] &= token["id"] not in self._controls
        return Tokenizer.from_str(json.dumps(parts))


def _messages(conversation: Conversation) -> Sequence[Mapping[str, str]]:
    return [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


class SeededChat:
    """For random weights, which have no tokenizer."""

    end_token, thinks = None, False

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def encode(self, message: Conversation, think: bool = False) -> list[int]:
        return seeded.encode("\n".join(each["content"] for each in _messages(message)), self._vocabulary)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(seeded.spell, tokens))

    def decoder(self) -> Callable[[int], str]:
        return seeded.spell
