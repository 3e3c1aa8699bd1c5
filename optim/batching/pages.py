"""The pool of pages that hold keys and values, and the cache of prompts' prefixes in it."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from hashlib import blake2b

import numpy as np
from torch import Tensor

from optim import hardware

SLAB = 16
"""Pages are allocated this many at a time, and given back when all of them are free."""


def prefix_keys(prompt: np.ndarray, size: int, salt: bytes) -> list[bytes]:
    """A key for each whole page of `prompt` [any, T], which covers `salt` and every position up to the page's end."""
    keys = [blake2b(salt, digest_size=32).digest()]
    for stop in range(size, prompt.shape[1] + 1, size):
        keys.append(blake2b(keys[-1] + prompt[:, stop - size : stop].tobytes(), digest_size=32).digest())
    return keys[1:]


class PagePool:
    """A page is known by its address. It is held by one or more sequences, idle in the cache, or free.

    A pool serves one model under one set of switches, so its keys need not name them. All work on its pages must be
    queued on one stream: what was queued for a page's last holder then comes before anything for its next.
    """

    def __init__(self, allocate: Callable[[int], Tensor]) -> None:
        """`allocate(count)` gives a tensor of that many pages."""
        self._allocate = allocate
        self.most_pages = self.most_idle = math.inf
        """The pool grows past the first only when no page is idle."""
        self.holders = Counter[int]()
        self.idle = OrderedDict[int, None]()
        """The least recently used first."""
        self.free: list[int] = []
        """In order, and the lowest is taken first, so that the other slabs drain."""
        self._slabs: dict[int, Tensor] = {}
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._slabs)

    def __getitem__(self, page: int) -> Tensor:
        slab = self._slabs[page]
        return slab[(page - slab.data_ptr()) // slab[0].nbytes]

    def take(self) -> int:
        """Hold a page to write to."""
        page = self.free.pop(0) if self.free or self._grow() else self._evict()
        self.holders[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """Hold the page that has this key, if there is one."""
        if (page := self._pages.get(key)) is not None:
            self.idle.pop(page, None)
            self.holders[page] += 1
        return page

    def is_held(self, key: bytes) -> bool:
        return self._pages.get(key) in self.holders

    def publish(self, page: int, key: bytes) -> None:
        """Let others share a held page, whose writes have all been queued."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Iterable[int]) -> None:
        """The first of `pages` to become idle is the first to be evicted."""
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._keys:
                    self.idle[page] = None
                else:
                    self._free(page)
        while len(self.idle) > self.most_idle:
            self._free(self._evict())
        # A crowd that has left must not keep all its slabs for the sake of an idle page in each.
        while not self.holders and len(self) > 2 * max(self.most_idle, SLAB):
            self._free(self._evict())

    def _grow(self) -> bool:
        if self.idle and len(self) + SLAB > self.most_pages:
            return False
        try:
            slab = self._allocate(SLAB)
        except RuntimeError as error:
            if self.idle and hardware.out_of_memory(error):
                return False
            raise
        self.free = list(range(slab.data_ptr(), slab.data_ptr() + slab.nbytes, slab.nbytes // SLAB))
        self._slabs |= dict.fromkeys(self.free, slab)
        return True

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page

    def _free(self, page: int) -> None:
        insort(self.free, page)
        slab = self._slabs[page]
        start, stop = (bisect_left(self.free, slab.data_ptr() + offset) for offset in (0, slab.nbytes))
        if stop - start == SLAB:
            for each in self.free[start:stop]:
                del self._slabs[each]
            del self.free[start:stop]
