"""Text as the front ends and the service see it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

import torch

from optim import Options, Store
from zerostream.core.errors import RequestError
from zerostream.core.parameters import request_method, sampling_of
from zerostream.core.requests import checked_count, checked_sampling, checked_seed
from zerostream.core.workload import Workload
from zerostream.weights.checkpoints import placed
from zerostream.weights.hub import Source
from zerostream.workloads.text import loader
from zerostream.workloads.text.calls import CallFormat
from zerostream.workloads.text.chat import Chat, SeededChat
from zerostream.workloads.text.engine import TextChunk, TextEngine, TextRequest
from zerostream.workloads.text.grammar import checked_grammar, format_rule
from zerostream.workloads.text.memory import LeanVariants, is_short
from zerostream.workloads.text.model import SEEDED, SINGLE_CAPACITY, TextNetwork
from zerostream.workloads.text.parameters import (
    CHARACTERS_PER_TOKEN,
    TextParameters,
    checked_conversation,
    checked_range,
    checked_stop,
)
from zerostream.workloads.text.parameters import DEFAULT_MAX_TOKENS as DEFAULT_MAX_TOKENS
from zerostream.workloads.text.parameters import MAX_CHARACTERS as MAX_CHARACTERS
from zerostream.workloads.text.tools import Tool, checked_tools, name_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_VARIABLE = "ZEROSTREAM_MAX_CONTEXT"


class Text(Workload):
    """Creating one reads the config and the tokenizer. The weights wait for `load`."""

    name = "text"
    step_name = "token"
    parameters, slots = TextParameters, 512
    extras = ("fp8_activations",)
    step_functions = ("next_token",)
    inapplicable = MappingProxyType({"predictor_graph": "does not apply: only speech has a codebook predictor"})

    def __init__(self, model: str = DEFAULT_MODEL, max_context: int | None = None) -> None:
        """`max_context`, or else `$ZEROSTREAM_MAX_CONTEXT`, lowers the model's own context."""
        self.model = model
        self.source = None if model in SEEDED else Source.parse(model, loader.REVISIONS)
        if self.source is None:
            self.config = SEEDED[model]
            self.chat: Chat = SeededChat(self.config.vocabulary)
            self.limits = loader.Limits()
        else:
            self.config, self.chat, self.limits = loader.read_folder(self.source.fetch(loader.SMALL_FILES))
        if most := os.environ.get(CONTEXT_VARIABLE) if max_context is None else str(max_context):
            if not most.isdecimal() or int(most) < 2:
                raise RequestError(f"The most context must be a whole number of tokens, 2 or more, not {most[:40]!r}.")
            self.config = replace(self.config, capacity=min(self.config.capacity, int(most)))

    request = request_method(TextParameters, TextRequest)

    def check(self, given: TextParameters) -> TextRequest:
        if given.think and not self.chat.thinks:
            raise RequestError("This model has no thinking to turn on: leave `think` out.")
        shown, allowed, forced = checked_tools(given.tools, given.tool_choice)
        answer = format_rule(given.response_format)
        adjustments = {
            "presence_penalty": checked_range(given.presence_penalty, "The presence penalty", -2, 2),
            "frequency_penalty": checked_range(given.frequency_penalty, "The frequency penalty", -2, 2),
            "min_p": checked_range(given.min_p, "Min-p", 0, 1),
        }
        capacity = min(self.config.capacity, SINGLE_CAPACITY) if given.path == "single" else self.config.capacity
        tokens, format = self._prompt(given, shown)
        note = None
        if shown and not forced and len(tokens) >= capacity:
            note = f"The tools were left out: with them the prompt has {len(tokens):,} tokens, and does not fit."
            allowed, (tokens, format) = [], self._prompt(given, [])
        if (room := capacity - len(tokens)) < 1:
            what = "conversation" if given.messages else "prompt"
            where = " on the single path" * (capacity < self.config.capacity)
            raise RequestError(
                f"The {what} is too long: {len(tokens):,} tokens, and the limit{where} is {capacity - 1:,}."
            )
        limit = (
            self.limits.max_tokens if given.max_tokens is None else checked_count(given.max_tokens, "The token limit")
        )
        steps, format = min(room, limit), format if allowed else None
        grammar = self._grammar(given, answer, format, allowed, forced)
        batched = bool(grammar or any(adjustments.values()))
        if batched and given.path == "single":
            raise RequestError(
                "The single path has no response formats, forced calls, min_p, or penalties for presence or frequency."
            )
        return TextRequest(
            seed=checked_seed(given.seed),
            max_steps=steps,
            path="batched" if batched or len(tokens) + steps > SINGLE_CAPACITY else given.path,
            prompt=tuple(tokens),
            stop=(() if grammar else self.limits.stop) if given.stop is None else checked_stop(given.stop),
            sampling=checked_sampling(self.config.sampling, **sampling_of(given)),
            cache_salt=given.cache_salt,
            grammar=grammar,
            call_format=format,
            tools=tuple(map(name_of, allowed)),
            parallel_tool_calls=bool(given.parallel_tool_calls),
            note=note,
            **adjustments,  # type: ignore[arg-type]
        )

    def _prompt(self, given: TextParameters, tools: Sequence[Tool]) -> tuple[list[int], CallFormat | None]:
        messages = checked_conversation(
            given, min(MAX_CHARACTERS, CHARACTERS_PER_TOKEN * max(self.config.capacity, SINGLE_CAPACITY))
        )
        format: CallFormat | None = None
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            tokens, format = self.chat.encode_with_tools(messages, tools, bool(given.think))
        else:
            tokens = self.chat.encode(messages, bool(given.think))
        if max(tokens) >= self.config.vocabulary:
            raise RequestError(f"The prompt needs token {max(tokens):,}, which the tokenizer has but the model lacks.")
        return tokens, format

    def _grammar(
        self, given: TextParameters, answer: str | None, format: CallFormat | None, tools: Sequence[Tool], forced: bool
    ) -> str | None:
        """For a reply that must be calls, or the `answer` of its response format, or either."""
        if not (answer or forced):
            return None
        if self.source is None:
            raise RequestError("Random weights have no tokenizer, so their reply cannot be held to JSON or to a call.")
        if given.think:
            raise RequestError("A reply that is held to JSON or to a call has no room to think: leave `think` out.")
        rules = {"answer": f"answer: {answer}"} if not forced else {}
        if format:
            rules["calls"] = format.rules(tools, bool(given.parallel_tool_calls), self.chat.markers)
        return checked_grammar("\n".join([f"start: {' | '.join(rules)}", *rules.values()]))

    @cached_property
    def network(self) -> tuple[TextNetwork, str]:
        return loader.load_network(self.config, self.source)

    def load(self) -> None:
        self.weights = self.network[1]

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> TextEngine:
        if is_short(model := self.network[0], device, dtype):
            return TextEngine(self.config, model, self.chat, store, LeanVariants(model, device, dtype, store))
        return TextEngine(self.config, placed(model, device, dtype), self.chat, store)

    def example(self) -> TextRequest:
        return replace(self.request("Hello.", max_tokens=3, seed=0), fixed_length=True)

    def gpu_seconds(self, request: TextRequest, options: Options) -> float:
        decoder = self.config.decoder
        gigabytes = decoder.layers * decoder.width * (3 * decoder.mlp_width + 4 * decoder.width) * 2e-9
        launching = 0.1e-3 if options.steady_graph else 1.2e-3
        reading = len(request.prompt) * gigabytes * 2e-5
        return 5 + 2 * gigabytes + reading + request.max_steps * (decoder.layers * launching + gigabytes / 400)

    def join(self, chunks: Sequence[TextChunk]) -> str:
        return "".join(chunk.text for chunk in chunks)
