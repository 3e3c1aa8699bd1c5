"""Text as the front ends and the service see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

import torch

from optim import Options, Store
from zerostream.core.errors import RequestError
from zerostream.core.requests import checked_count, checked_sampling, checked_seed, checked_text
from zerostream.core.workload import Workload
from zerostream.weights.checkpoints import placed
from zerostream.weights.hub import Source
from zerostream.workloads.text import loader
from zerostream.workloads.text.chat import Chat, SeededChat, TemplateChat
from zerostream.workloads.text.engine import TextChunk, TextEngine, TextRequest
from zerostream.workloads.text.model import SEEDED, TextModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_TOKENS = 256
MAX_CHARACTERS = 16_000


class Text(Workload):
    """Creating one reads the config and the tokenizer. The weights wait for `load`."""

    name = "text"
    step_name = "token"
    step_functions = ("step",)
    inapplicable = MappingProxyType({"predictor_graph": "does not apply: only speech has a codebook predictor"})

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        self.model = model
        self.source = None if model in SEEDED else Source.parse(model, loader.REVISIONS)
        if self.source is None:
            self.config = SEEDED[model]
            self.chat: Chat = SeededChat(self.config.vocabulary)
        else:
            folder = self.source.fetch(loader.SMALL_FILES)
            self.config, self.chat = loader.read_config(folder), TemplateChat(folder)
        if not self.config.end_tokens and self.chat.end_token is not None:
            self.config = replace(self.config, end_tokens=(self.chat.end_token,))

    def request(
        self,
        prompt: str,
        *,
        max_tokens: int | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> TextRequest:
        """Check the input and tokenise it.

        Args:
            prompt: The user's message.
            max_tokens: The most tokens to make. The default is 256.
            seed: Makes the reply repeatable. The default is a random one, which the receipt gives.
            temperature: 0 is greedy. This and the next three default to the model's own.
            top_k: Draw from this many of the likeliest tokens; 0 cuts nothing.
            top_p: Draw from the likeliest tokens that make up this share; 1 cuts nothing.
            repetition_penalty: Above 1 discourages tokens that have appeared.
        """
        tokens = self.chat.encode(checked_text(prompt, "prompt", MAX_CHARACTERS))
        capacity = self.config.capacity
        room = capacity - len(tokens)
        if room < 1:
            raise RequestError(f"The prompt is too long: {len(tokens):,} tokens, and the limit is {capacity - 1:,}.")
        steps = min(room, DEFAULT_MAX_TOKENS) if max_tokens is None else checked_count(max_tokens, "The token limit")
        if steps > room:
            raise RequestError(f"The token limit is too high: this prompt leaves room for {room:,} of {capacity:,}.")
        sampling = checked_sampling(
            self.config.sampling,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
        )
        return TextRequest(seed=checked_seed(seed), max_steps=steps, prompt=tuple(tokens), sampling=sampling)

    @cached_property
    def network(self) -> tuple[TextModel, str]:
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
