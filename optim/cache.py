"""Building a thing once. Models, variants, packages, kernels and graphs are all kept this way."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

from optim.measure import tally

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_choosing = threading.Lock()


class Cache(Generic[K, V]):
    """`cache.get(key, build)` calls `build` once, however many threads ask. If it raises, nothing is kept.

    With a `kind`, building is set-up of that kind, and every `get` enters the entry's `Cost` in the tally. So a tally
    knows all that its run relies on, and `cost.evict()` drops an entry that no run needs. `pinned` entries cannot go.
    """

    def __init__(self, kind: str | None = None, *, pinned: bool = False) -> None:
        self.kind, self.pinned = kind, pinned
        self._entries: dict[K, tuple[V, tally.Cost | None]] = {}
        self._building: weakref.WeakValueDictionary[K, threading.Lock] = weakref.WeakValueDictionary()

    def get(self, key: K, build: Callable[[], V]) -> V:
        value, cost = self._entries.get(key) or self._build(key, build)
        if cost is not None:
            tally.use(cost)
        return value

    def peek(self, key: K) -> V | None:
        """The entry if it is there. Looking is no use of it."""
        return self._entries.get(key, (None,))[0]

    def cost(self, key: K) -> tally.Cost | None:
        return self._entries[key][1]

    def values(self) -> list[V]:
        return [value for value, _ in list(self._entries.values())]

    def discard(self, key: K) -> None:
        _, cost = self._entries.pop(key, (None, None))
        if cost is not None:
            cost.evict = None

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts empty, as locks, graphs and loaded packages cannot be copied."""
        return partial(Cache, self.kind, pinned=self.pinned), ()

    def _build(self, key: K, build: Callable[[], V]) -> tuple[V, tally.Cost | None]:
        with _choosing:
            building = self._building.setdefault(key, threading.Lock())
        with building:
            if entry := self._entries.get(key):
                return entry
            if self.kind is None:
                entry = build(), None
            else:
                with tally.setup(self.kind) as cost:
                    entry = build(), cost
                if not self.pinned:  # a cost outlives its run, and must keep neither the cache nor the key alive
                    cost.evict = partial(Cache._evict, weakref.ref(self), weakref.ref(cost))
            self._entries[key] = entry
            return entry

    @staticmethod
    def _evict(cache: weakref.ref[Cache], cost: weakref.ref[tally.Cost]) -> None:
        if (held := cache()) is not None:
            for key in [key for key, entry in list(held._entries.items()) if entry[1] is cost()]:
                held.discard(key)
