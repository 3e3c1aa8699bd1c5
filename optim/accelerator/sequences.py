"""The sequences of one call to `generate`: one on the one-row kernels, or several on the batched ones."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from optim.accelerator.decoding import LanguageModel
from optim.accelerator.prefill import Prefill
from optim.batching.decoder import BatchedDecoder
from optim.cache import Cache
from optim.graphs.graphed import Graphed
from optim.options import Options

CAPACITY = 1024
"""A cache holds this many positions times a power of 4, since each size has its own graphs and package."""
FIRST_ROOM = 3072
"""A cache starts with room for at most this many new tokens, and grows."""
SMALLEST_BATCH = 16


class Row:
    """A cache for one sequence, with the graphs that point at it."""

    def __init__(self, original: LanguageModel, capacity: int) -> None:
        self.cache = original.decoder.new_cache(capacity)
        self.prefill, self.step = Prefill(original.decoder, self.cache), Graphed(self.decode, limit=16)

    def decode(self, model: LanguageModel, token: Tensor) -> Tensor:
        return model.logits(model.decoder.step(model.lookup(model.table, token), self.cache))


class StepBuffers:
    """What the calls on one model share."""

    def __init__(self, original: LanguageModel) -> None:
        self.original, self.step = original, Graphed(self.decode, limit=64, one_pool=True)
        self._rows, self._decoders = Cache[int, Row](), Cache[tuple[object, ...], BatchedDecoder]()

    def row(self, positions: int) -> Row:
        return self._rows.get(capacity := _capacity(positions), partial(Row, self.original, capacity))

    def batched(self, model: LanguageModel, positions: int, fused: bool) -> BatchedDecoder:
        build = partial(BatchedDecoder, model.decoder, capacity := max(_capacity(positions), 64), fused=fused)
        return self._decoders.get((model, capacity, fused), build)

    def decode(self, decoder: BatchedDecoder, tokens: Tensor, places: Tensor) -> Tensor:
        return F.linear(decoder(self.original.table[tokens], *places, packed=False), self.original.head)


class One:
    def __init__(self, space: StepBuffers, model: LanguageModel, options: Options, prompt: Tensor, new: int) -> None:
        self.space, self.model, self.options, self.length = space, model, options, len(prompt)
        self.row = space.row(self.length + min(new, FIRST_ROOM))
        self.logits = model.logits(self.row.prefill(model.table[prompt], options, model.decoder))
        """Those of the prompt's last token."""

    def step(self, token: Tensor) -> Tensor:
        self.length += 1
        if self.length > (old := self.row.cache).capacity:
            self.row = self.space.row(self.length)
            self.row.cache.reset()
            self.row.cache.held[:, :, :, : old.capacity] = old.held
            self.row.cache.position.copy_(old.position)
        return self.row.step.under(self.options)(self.model, token)

    def held(self) -> list[Tensor]:
        """Each sequence's keys and values, [2, layers, kv_heads, positions, head_dim]."""
        return [self.row.cache.held]


class Many:
    """Each prompt is read as `One` reads it, and then moves to pages of its own."""

    def __init__(
        self, space: StepBuffers, model: LanguageModel, options: Options, prompts: list[Tensor], new: int
    ) -> None:
        self.space, self.options, self.lengths = space, options, [len(prompt) for prompt in prompts]
        self.decoder = space.batched(model, max(self.lengths) + new, options.fusion)
        self.room, self.taken, size = min(new, FIRST_ROOM // 8), 0, self.decoder.page.positions
        self.caches, logits = [], []
        for prompt in prompts:
            one, pages = One(space, model, options, prompt, 0), -(-len(prompt) // size)
            held = F.pad(one.held()[0][:, :, :, : len(prompt)], (0, 0, 0, pages * size - len(prompt)))
            self.caches.append(self.decoder.new_cache(len(prompt) + self.room))
            self.caches[-1][:pages] = held.unflatten(3, (pages, size)).permute(3, 1, 0, 2, 4, 5)
            logits.append(one.logits)
        self.logits = torch.cat(logits)
        self._place()

    def step(self, tokens: Tensor) -> Tensor:
        if self.taken == self.room:
            self.room *= 2
            for index, (old, length) in enumerate(zip(self.caches, self.lengths, strict=True)):
                self.caches[index] = self.decoder.new_cache(length + self.room)
                self.caches[index][: len(old)] = old
            self._place()
        padded = F.pad(tokens, (0, self.places.shape[1] - len(tokens)))
        logits = self.space.step.under(self.options)(self.decoder, padded, self.places)[: len(tokens)]
        self.places[1, : len(tokens)] += 1
        self.taken += 1
        return logits

    def held(self) -> list[Tensor]:
        return [cache.permute(2, 1, 3, 0, 4, 5).flatten(3, 4) for cache in self.caches]

    def _place(self) -> None:
        """Each row's address and position. On a GPU, rows at -1 pad the batch to a size that has a graph."""
        rows = [(cache.data_ptr(), n + self.taken) for cache, n in zip(self.caches, self.lengths, strict=True)]
        if self.logits.is_cuda:
            rows += [(0, -1)] * (max(SMALLEST_BATCH, 1 << (len(rows) - 1).bit_length()) - len(rows))
        self.places = torch.tensor(rows).T.contiguous().to(self.logits.device)


def _capacity(positions: int) -> int:
    capacity = CAPACITY
    while capacity < positions:
        capacity *= 4
    return capacity
