"""The token loop."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optim import Graphed, Options, Store, Variants
from optim.accelerator.prefill import Prefill
from optim.cache import Cache
from optim.layers.kv_cache import KVCache
from optim.layers.sampling import FORCING, draw_noise, forcing_noise
from optim.measure import tally
from zerostream.core.engine import Session, Steps, Trace
from zerostream.core.events import Ending
from zerostream.workloads.paths import BatchingEngine
from zerostream.workloads.readback import Readback, one_ahead
from zerostream.workloads.text.batch import BatchedReply, TextBatch
from zerostream.workloads.text.chat import Chat
from zerostream.workloads.text.grammar import Matcher
from zerostream.workloads.text.memory import LeanVariants
from zerostream.workloads.text.model import SINGLE_CAPACITY, TextConfig, TextNetwork
from zerostream.workloads.text.reply import Reply, TextRequest
from zerostream.workloads.text.reply import TextChunk as TextChunk
from zerostream.workloads.workspace import Workspace


class TextSession(Session):
    def __init__(self, engine: TextEngine, request: TextRequest, options: Options) -> None:
        self.reply = Reply(request, engine.chat, engine.config.end_tokens)
        super().__init__(request, options, self._write(engine))

    def ending(self) -> Ending:
        return self.reply.ending()

    def _write(self, engine: TextEngine) -> Steps:
        with closing(engine.draws(self.request, self.options)) as draws:
            drawn = (Readback(token) for token, _ in draws)
            for readback in one_ahead(drawn) if self.options.steady_graph and engine.device.type == "cuda" else drawn:
                yield self.reply.events(*readback.tokens())
        return self.reply.ending()


class TextEngine(BatchingEngine):
    repeatable = True

    def __init__(
        self, config: TextConfig, model: TextNetwork, chat: Chat, store: Store, lean: LeanVariants | None = None
    ) -> None:
        """`model` is on its device, unless it is the one on the host that `lean` places."""
        self.config, self.model, self.chat, self.lean = config, model, chat, lean is not None
        self.device, dtype = (lean.device, lean.dtype) if lean else (model.table.device, model.table.dtype)
        self.variants = lean or Variants(model, store)
        self.cache = KVCache(config.decoder, min(config.capacity, SINGLE_CAPACITY), self.device, dtype)
        self._prefill = Prefill(model.decoder, self.cache)
        self._vocabulary = Cache[None, Any]()
        self.seen = torch.zeros(config.vocabulary, dtype=torch.bool, device=self.device)
        self.bias = torch.zeros(config.vocabulary, device=self.device)
        self._workspace = Workspace(self.cache, self.seen, self.bias)
        self._step = Graphed(self.next_token, "steady_graph")
        super().__init__(self.variants)

    def open(self, request: TextRequest, options: Options) -> Session:
        session = super().open(self._routed(request, options), options)
        if options.fp8_activations and not isinstance(session, BatchedReply):
            tally.skip("fp8_activations", "only the batched path has it")
        elif options.fp8_activations and not self.batch(options).decoder.fp8_activations:
            tally.skip("fp8_activations", "it needs fp8 weights")
        return session

    def open_single(self, request: TextRequest, options: Options) -> Session:
        return TextSession(self, request, options)

    def open_batched(self, batch: TextBatch, request: TextRequest, options: Options) -> BatchedReply:
        matcher = Matcher(request.grammar, self.vocabulary) if request.grammar and not request.fixed_length else None
        return BatchedReply(batch, Reply(request, self.chat, self.config.end_tokens), options, matcher)

    def new_batch(self, model: TextNetwork, options: Options) -> TextBatch:
        return TextBatch(self.config, model, options)

    def vocabulary(self) -> Any:
        return self._vocabulary.get(None, lambda: self.chat.vocabulary(self.config.vocabulary, self.config.end_tokens))

    def warm(self, options: Options) -> Iterator[object]:
        with suppress(ValueError):  # a tokenizer that llguidance cannot read fails only the requests that need it
            self.vocabulary()  # building it holds the GIL for about a second
        return super().warm(options)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """`Engine.step`, or with four arguments `next_token`, which was released under this name."""
        return (self.next_token if len(args) + len(kwargs) == 4 else super().step)(*args, **kwargs)

    def trace(self, request: TextRequest, options: Options, forced: Trace | None = None) -> Trace:
        draws = self.trace_batched if self._routed(request, options).path == "batched" else self.draws
        tokens, logits = zip(*draws(request, options, forced.choices if forced else None), strict=True)
        # The first logits come from the prefill, which does not use the one-row kernels or FP8.
        return Trace(torch.cat(tokens), torch.cat(logits)[1:])

    def draws(
        self, request: TextRequest, options: Options, forced: Tensor | None = None
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        """`max_steps` tokens with their logits, all on the device. `forced` [steps] dictates the tokens."""
        model, step = self.variants[options], self._step.under(options)
        settings = (request.sampling if forced is None else FORCING).tensor(self.device)
        generator = torch.Generator(self.device).manual_seed(request.seed)
        size = self.config.vocabulary

        with self._workspace.lease() as take_turn:
            take_turn()
            hidden, token = self._begin(model, request, options), None
            for index in range(request.max_steps):
                take_turn()
                noise = draw_noise((size,), generator) if forced is None else forcing_noise(forced[index], size)
                if token is None:
                    token, logits = self._draw(model, hidden, noise, settings)
                else:
                    self.cache.filled += 1
                    token, logits = step(model, token, noise, settings)
                yield token, logits

    def next_token(self, model: TextNetwork, token: Tensor, noise: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        return self._draw(model, model.decoder.step(model.lookup(model.table, token), self.cache), noise, settings)

    def _draw(self, model: TextNetwork, hidden: Tensor, noise: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        logits = model.logits(hidden)
        token = model.sampler(model.sampler.apply_penalties(logits, self.seen, self.bias, settings), noise, settings)
        self.seen.index_fill_(0, token, True)
        return token, logits

    def _begin(self, model: TextNetwork, request: TextRequest, options: Options) -> Tensor:
        prompt = torch.tensor(request.prompt, device=self.device)
        self.seen.zero_().index_fill_(0, prompt, True)
        self.bias[list(self.config.end_tokens)] = -torch.inf if request.fixed_length else 0.0
        if self.lean:  # there may be no originals, and no room for a graph of each length
            plain = self.variants[Options(fp8=options.fp8, int8=options.int8)]
            return Prefill(plain.decoder, self.cache)(plain.table[prompt], Options())
        return self._prefill(self.model.table[prompt], options, model.decoder)

    def _routed(self, request: TextRequest, options: Options) -> TextRequest:
        return replace(request, path="batched") if request.path == "auto" and options.fp8_activations else request
