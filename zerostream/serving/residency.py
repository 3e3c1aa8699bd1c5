"""The one owner of what is on the GPU.

Every model, variant, graph and codec, and Whisper too, is an entry of an `optim.cache.Cache`, and a job's tally lists
the entries that the job relies on. So there is no second list to keep right.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Set
from itertools import count
from weakref import WeakKeyDictionary

import torch

from optim.measure.tally import Cost


class Residency:
    def __init__(self) -> None:
        self._last_used: WeakKeyDictionary[Cost, int] = WeakKeyDictionary()
        self._jobs = count()

    def touch(self, used: Iterable[Cost]) -> None:
        """One job's entries age together. So a graph is never younger than the model that it holds on to."""
        self._last_used.update(dict.fromkeys((cost for cost in used if cost.evict), next(self._jobs)))

    def evict(self, needed: Set[Cost], jobs: int = 1) -> bool:
        """Drop what the `jobs` least recent jobs left behind, apart from `needed`. False if there was nothing."""
        spare = {cost: age for cost, age in self._last_used.items() if cost.evict and cost not in needed}
        oldest = sorted(set(spare.values()))[:jobs]
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a graph must not go while it runs
        for cost, age in spare.items():
            if age in oldest and cost.evict:
                cost.evict()
        gc.collect()
        torch.cuda.empty_cache()
        return bool(oldest)
