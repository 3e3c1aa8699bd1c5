"""From a conversation to token ids, and from token ids back to text."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from optim.measure.tally import summary
from zerostream.core.errors import CheckpointError, RequestError
from zerostream.weights import seeded
from zerostream.workloads.text import calls, dialogue
from zerostream.workloads.text.calls import CallFormat
from zerostream.workloads.text.tools import Tool

Conversation = str | Sequence[Mapping[str, Any]]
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

    def encode_with_tools(
        self, messages: Sequence[dialogue.Message], tools: Sequence[Tool], think: bool = False
    ) -> tuple[list[int], CallFormat]:
        """The same where tools are offered or have been called, and how the prompt asks for calls to be written."""

    @property
    def markers(self) -> Mapping[str, int]:
        """Those of `calls.MARKERS` that are single tokens."""

    def with_markers(self) -> Chat:
        """One that decodes `markers`, even if they are special tokens."""

    def vocabulary(self, size: int, end_tokens: Sequence[int]) -> Any:
        """llguidance's view of the tokenizer, or None if there is none."""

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
        self.markers = {text: number for number, text in self._controls.items() if text in calls.MARKERS}
        self._spelt = re.compile("|".join(map(re.escape, self._controls.values())) or "(?!)")
        # Such a token is found after normalising, which may make it out of other characters.
        self._normalizer = self._backend.normalizer if any(added[each].normalized for each in self._controls) else None

    def encode(self, message: Conversation, think: bool = False) -> list[int]:
        return self._encode(_messages(message), (), think)

    def encode_with_tools(
        self, messages: Sequence[dialogue.Message], tools: Sequence[Tool], think: bool = False
    ) -> tuple[list[int], CallFormat]:
        if format := self._call_format:
            with suppress(RequestError):  # a template is stricter about some conversations when they have tools
                return self._encode(dialogue.fitted(messages, format), tools, think), format
        with suppress(RequestError):
            return self._encode(dialogue.described(messages, tools), (), think), calls.DESCRIBED
        return self._encode(dialogue.described(messages, tools, system=False), (), think), calls.DESCRIBED

    def with_markers(self) -> TemplateChat:
        twin = copy.copy(self)
        twin._silent = self._silent - set(self.markers.values())
        return twin

    def vocabulary(self, size: int, end_tokens: Sequence[int]) -> Any:
        from llguidance import LLTokenizer

        return LLTokenizer(self._backend.to_str(), max(size, self._backend.get_vocab_size()), list(end_tokens))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode([token for token in tokens if token not in self._silent], skip_special_tokens=False)

    def decoder(self) -> Callable[[int], str]:
        stream, held = DecodeStream(skip_special_tokens=False), list[int]()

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

    def _encode(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool], think: bool) -> list[int]:
        given: list[Any] = [[self._without_thoughts(each) for each in messages], tools]
        tokenizer = self._backend
        said = "".join([*(each["content"] for each in given[0]), *_strings(given)])
        if self._spelt.search(said + (self._normalizer.normalize_str(said) if self._normalizer else "")):
            breaks = {ord(control[0]): control[0] + _BREAK for control in self._controls.values()}
            given, tokenizer = _translated(given, breaks), self._mending
        try:
            prompt = self._render(given[0], think, given[1])
        except Exception as error:
            raise RequestError(f"This model's chat template refuses the conversation ({summary(error)}).") from error
        return tokenizer.encode_batch_fast([prompt], add_special_tokens=False)[0].ids  # `encode` holds the GIL

    def _render(self, messages: Sequence[Mapping[str, Any]], think: bool = False, tools: Sequence[Tool] = ()) -> str:
        # Llama's template takes the first turn for the user's, unless it is told to put the tools elsewhere.
        first = next((each["role"] for each in messages if each["role"] != "system"), None)
        settings = {"enable_thinking": think, "tools_in_user_message": first == "user"}
        return self._tokenizer.apply_chat_template(
            list(messages), list(tools) or None, tokenize=False, add_generation_prompt=True, **settings
        )

    @cached_property
    def _call_format(self) -> CallFormat | None:
        """How the template writes an earlier call, if it shows the model its tools and that is a form that we read."""
        tool = {"type": "function", "function": {"name": "NAME", "description": "PURPOSE", "parameters": {}}}
        call = {"id": "123456789", "type": "function", "function": {"name": "NAME", "arguments": {"a": 1}}}
        result = {"role": "tool", "content": "2", "tool_call_id": "123456789"}
        turns = [*_messages("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        try:
            written = re.sub(r"\s|\[CALL_ID\]\d*", "", self._render(turns, tools=[tool]))
        except Exception:
            return None
        for format in (calls.QWEN, calls.MISTRAL, calls.MISTRAL_SMALL, calls.LLAMA):
            if "PURPOSE" in written and re.sub(r"\s", "", format.opening + format.head) + '{"a":1}' in written:
                return format
        return None

    def _turn_end(self) -> int | None:
        """The control token that the template puts after a reply, or else the tokenizer's own end token."""
        turns = [*_messages("Hi"), {"role": "assistant", "content": _SLOT}, *_messages("Hi")]
        try:
            after = self._render(turns).partition(_SLOT)[2].lstrip()
        except Exception:  # it knows one turn only, and `encode` says so to whoever sends more
            after = ""
        found = [number for number, control in self._controls.items() if after.startswith(control)]
        return max(found, key=lambda number: len(self._controls[number]), default=self._tokenizer.eos_token_id)

    def _without_thoughts(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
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


def _messages(conversation: Conversation) -> Sequence[Mapping[str, Any]]:
    return [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | Sequence):
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(each)


def _translated(value: Any, table: Mapping[int, str]) -> Any:
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, Mapping):
        return {key.translate(table): _translated(each, table) for key, each in value.items()}
    return [_translated(each, table) for each in value] if isinstance(value, Sequence) else value


class SeededChat:
    """For random weights, which have no tokenizer."""

    end_token, thinks, markers = None, False, MappingProxyType[str, int]({})

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def encode(self, message: Conversation, think: bool = False) -> list[int]:
        return seeded.encode("\n".join(each["content"] for each in _messages(message)), self._vocabulary)

    def encode_with_tools(
        self, messages: Sequence[dialogue.Message], tools: Sequence[Tool], think: bool = False
    ) -> tuple[list[int], CallFormat]:
        return self.encode(dialogue.described(messages, tools)), calls.DESCRIBED

    def with_markers(self) -> SeededChat:
        return self

    def vocabulary(self, size: int, end_tokens: Sequence[int]) -> None:
        return None

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(seeded.spell, tokens))

    def decoder(self) -> Callable[[int], str]:
        return seeded.spell
