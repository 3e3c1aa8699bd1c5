"""The token loop."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from optim import Graphed, Options, Sampling, Store, Variants
from optim.layers.sampling import FORCING, draw_noise, forcing_noise
from zerostream.core.engine import Engine, Trace
from zerostream.core.events import Chunk, Ending, Step
from zerostream.core.requests import Request
from zerostream.workloads.prefill import Prefill
from zerostream.workloads.readback import Readback
from zerostream.workloads.text.chat import Chat
from zerostream.workloads.text.model import TextConfig, TextModel


@dataclass(frozen=True, kw_only=True)
class TextRequest(Request):
    prompt: tuple[int, ...]
    sampling: Sampling


@dataclass(frozen=True)
class TextChunk(Chunk):
    text: str


class TextEngine(Engine):
    def __init__(self, config: TextConfig, model: TextModel, chat: Chat, store: Store) -> None:
        self.config, self.model, self.chat, self.device = config, model, chat, model.table.device
        self.variants = Variants(model, store)
        self.cache = model.decoder.new_cache(config.capacity)
        self._prefill = Prefill(model.decoder, self.cache)
        self.seen = torch.zeros(config.vocabulary, dtype=torch.bool, device=self.device)
        self.bias = torch.zeros(config.vocabulary, device=self.device)
        self._step = cache(lambda on: Graphed(self.step, "steady_graph", enabled=on))

    def stream(self, request: TextRequest, options: Options) -> Generator[Step | Chunk, None, Ending]:
        drawn = (Readback(token) for token, _ in self.draws(request, options))
        decode, tokens, sent, reason = self.chat.decoder(), [], 0, "max_tokens"
        for readback in _one_ahead(drawn) if options.steady_graph and self.device.type == "cuda" else drawn:
            (token,) = readback.tokens()
            if token in self.config.end_tokens:
                reason = "end_token"
                break
            tokens.append(token)
            sent += len(piece := decode(token))
            yield Step()
            yield TextChunk(1, piece)
        text = self.chat.decode(tokens)
        if text[sent:]:  # the reply stopped inside a character
            yield TextChunk(0, text[sent:])
        return Ending(reason, {"text": text})

    def trace(self, request: TextRequest, options: Options, forced: Trace | None = None) -> Trace:
        tokens, logits = zip(*self.draws(request, options, forced.choices if forced else None), strict=True)
        # The first logits come from the prefill, which does not use the one-row kernels or FP8.
        return Trace(torch.cat(tokens), torch.cat(logits)[1:])

    def draws(
        self, request: TextRequest, options: Options, forced: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """`max_steps` tokens with their logits, all on the device. `forced` [steps] dictates the tokens."""
        model, step = self.variants[options], self._step(options.steady_graph)
        settings = (request.sampling if forced is None else FORCING).tensor(self.device)
        generator = torch.Generator(self.device).manual_seed(request.seed)
        size = self.config.vocabulary

        hidden, token = self._begin(model, request, options), None
        for index in range(request.max_steps):
            noise = draw_noise((size,), generator) if forced is None else forcing_noise(forced[index], size)
            if token is None:
                token, logits = self._draw(model, hidden, noise, settings)
            else:
                token, logits = step(model, token, noise, settings)
            yield token, logits

    def step(self, model: TextModel, token: Tensor, noise: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        return self._draw(model, model.decoder.step(model.lookup(model.table, token), self.cache), noise, settings)

    def _draw(self, model: TextModel, hidden: Tensor, noise: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        logits = model.logits(hidden)
        token = model.sampler(model.sampler.apply_penalties(logits, self.seen, self.bias, settings), noise, settings)
        self.seen.index_fill_(0, token, True)
        return token, logits

    def _begin(self, model: TextModel, request: TextRequest, options: Options) -> Tensor:
        prompt = torch.tensor(request.prompt, device=self.device)
        self.seen.zero_().index_fill_(0, prompt, True)
        self.bias[list(self.config.end_tokens)] = -torch.inf if request.fixed_length else 0.0
        return self._prefill(self.model.table[prompt], options, model.decoder)


def _one_ahead(drawn: Iterator[Readback]) -> Iterator[Readback]:
    """After the first token, queue each step before reading the last one's, so that the GPU never waits for the host.

    Eager steps do without: the host is their bottleneck, and this would only make every token late.
    """
    yield next(drawn)
    waiting = next(drawn, None)
    while waiting is not None:
        ready, waiting = waiting, next(drawn, None)
        yield ready
