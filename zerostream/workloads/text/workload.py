"""Text as the front ends and the service see it."""

from __future__ import annotations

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
from zerostream.workloads.text.chat import Chat, SeededChat
from zerostream.workloads.text.engine import TextChunk, TextEngine, TextRequest
from zerostream.workloads.text.model import SEEDED, TextNetwork
from zerostream.workloads.text.parameters import DEFAULT_MAX_TOKENS as DEFAULT_MAX_TOKENS
from zerostream.workloads.text.parameters import MAX_CHARACTERS as MAX_CHARACTERS
from zerostream.workloads.text.parameters import TextParameters, checked_conversation, checked_stop

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Text(Workload):
    """Creating one reads the config and the tokenizer. The weights wait for `load`."""

    name = "text"
    step_name = "token"
    parameters, slots = TextParameters, 512
    step_functions = ("next_token",)
    inapplicable = MappingProxyType({"predictor_graph": "does not apply: only speech has a codebook predictor"})

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        self.model = model
        self.source = None if model in SEEDED else Source.parse(model, loader.REVISIONS)
        if self.source is None:
            self.config = SEEDED[model]
            self.chat: Chat = SeededChat(self.config.vocabulary)
            self.limits = loader.Limits()
        else:
            self.config, self.chat, self.limits = loader.read_folder(self.source.fetch(loader.SMALL_FILES))

    request = request_method(TextParameters, TextRequest)

    def check(self, given: TextParameters) -> TextRequest:
        max_tokens, stop = given.max_tokens, self.limits.stop if given.stop is None else checked_stop(given.stop)
        if given.think and not self.chat.thinks:
            raise RequestError("This model has no thinking to turn on: leave `think` out.")
        tokens = self.chat.encode(checked_conversation(given), bool(given.think))
        if max(tokens) >= self.config.vocabulary:
            raise RequestError(f"The prompt needs token {max(tokens):,}, which the tokenizer has but the model lacks.")
        capacity = self.config.capacity
        room = capacity - len(tokens)
        if room < 1:
            what = "conversation" if given.messages else "prompt"
            raise RequestError(f"The {what} is too long: {len(tokens):,} tokens, and the limit is {capacity - 1:,}.")
        steps = (
            min(room, self.limits.max_tokens) if max_tokens is None else checked_count(max_tokens, "The token limit")
        )
        if steps > room:
            raise RequestError(f"The token limit is too high: this prompt leaves room for {room:,} of {capacity:,}.")
        return TextRequest(
            seed=checked_seed(given.seed),
            max_steps=steps,
            path=given.path,
            prompt=tuple(tokens),
            stop=stop,
            sampling=checked_sampling(self.config.sampling, **sampling_of(given)),
        )

    @cached_property
    def network(self) -> tuple[TextNetwork, str]:
        return loader.load_network(self.config, self.source)

    def load(self) -> None:
        self.weights = self.network[1]

    def start(self, device: torch.device, dtype: torch.dtype, store: Store) -> TextEngine:
        return TextEngine(self.config, placed(self.network[0], device, dtype), self.chat, store)

    def example(self) -> TextRequest:
        return replace(self.request("Hello.", max_tokens=3, seed=0), fixed_length=True)

    def gpu_seconds(self, request: TextRequest, options: Options) -> float:
        decoder = self.config.decoder
        gigabytes = decoder.layers * decoder.width * (3 * decoder.mlp_width + 4 * decoder.width) * 2e-9
        launching = 0.1e-3 if options.steady_graph else 1.2e-3
        return 5 + 2 * gigabytes + request.max_steps * (decoder.layers * launching + gigabytes / 400)

    def join(self, chunks: Sequence[TextChunk]) -> str:
        return "".join(chunk.text for chunk in chunks)
