"""Which pages each sequence has, on the host and on the device."""

from __future__ import annotations

from itertools import takewhile

import numpy as np
import torch

from optim.batching.decoder import BatchedDecoder
from optim.batching.pages import PagePool, prefix_keys
from optim.batching.plan import upload


class PageTables:
    """A table for each slot. The tables never move, so a CUDA graph serves sequences of any length."""

    def __init__(self, decoder: BatchedDecoder, slots: int) -> None:
        self.size = size = decoder.page.positions
        self.pool = PagePool(lambda count: decoder.new_cache(count * size))
        self._tables = decoder.cos.new_zeros(slots, -(-len(decoder.cos) // size), dtype=torch.int64)
        self.addresses = self._tables.data_ptr() + self._tables[0].nbytes * np.arange(slots)
        self.positions, self.rooms = np.zeros((2, slots), np.int64)
        """How many positions each has been fed, and how many its pages hold."""
        self.pages: list[list[int]] = [[] for _ in range(slots)]
        self._keys: list[list[bytes]] = [[] for _ in range(slots)]
        self._unsent: dict[int, int] = {}

    def begin(self, slot: int, prompt: np.ndarray, salt: bytes | None = None) -> None:
        """Start a sequence. Given a `salt`, it shares pages: that and `prompt` [any, T] must then determine them."""
        self.release(slot)
        self._keys[slot] = [] if salt is None else prefix_keys(prompt, self.size, salt)

    def held(self, prompt: np.ndarray, salt: bytes) -> int:
        """How many of a prompt's positions would cost no memory, as other sequences hold their pages."""
        return self.size * sum(1 for _ in takewhile(self.pool.is_held, prefix_keys(prompt, self.size, salt)))

    def release(self, slot: int) -> None:
        self.pool.release(reversed(self.pages[slot]))  # a page is of no use without those before it
        self.pages[slot], self._keys[slot], self.positions[slot], self.rooms[slot] = [], [], 0, 0

    def skip(self, slot: int, most: int) -> int:
        """Go on by up to `most` positions, over pages that the cache has. Returns by how many."""
        start, keys, pages = int(self.positions[slot]), self._keys[slot], self.pages[slot]
        for index in range(start // self.size, min(len(keys), (start + most) // self.size)):
            if (page := self.pool.share(keys[index])) is None:
                break
            self.pool.release(pages[index:])  # another sequence finished the page that this one had begun
            del pages[index:]
            self._append(slot, page)
            self.positions[slot] = self.rooms[slot]
        return int(self.positions[slot]) - start

    def reserve(self, slot: int, count: int) -> None:
        """Make room for `count` more positions."""
        while self.rooms[slot] < self.positions[slot] + count:
            self._append(slot, self.pool.take())

    def publish(self, slot: int, count: int) -> None:
        """Offer the prompt's pages that its latest `count` positions filled, once their step has been queued."""
        stop, keys = int(self.positions[slot]), self._keys[slot]
        for index in range((stop - count) // self.size, min(len(keys), stop // self.size)):
            self.pool.publish(self.pages[slot][index], keys[index])

    def send(self) -> None:
        """Bring the device's tables up to date."""
        if self._unsent:
            entries, pages = upload(np.array([[*self._unsent], [*self._unsent.values()]]), self._tables.device)
            self._tables.view(-1).index_copy_(0, entries, pages)
            self._unsent = {}

    def _append(self, slot: int, page: int) -> None:
        pages = self.pages[slot]
        self._unsent[slot * self._tables.shape[1] + len(pages)] = page
        pages.append(page)
        self.rooms[slot] = len(pages) * self.size
