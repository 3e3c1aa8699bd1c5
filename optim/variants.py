"""The forms of a model under `fp8` or `int8`, `fusion` and `aoti`, each built when first asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic

from optim import hardware
from optim.aot.compiler import aoti
from optim.aot.store import Store
from optim.cache import Cache
from optim.clone import M
from optim.fusion import fuse
from optim.measure import tally
from optim.options import Options
from optim.quantisation.weight_only import fp8, int8


class Variants(Generic[M]):
    """`variants[options]` is the model under those options; with all of those off it is the original itself.

    A transform that cannot run here is left out, and the tally says why on every request that asks for it.
    `transforms` replaces the default for a switch, as in `fusion=my_fuse`.
    """

    def __init__(self, model: M, store: Store | None = None, **transforms: Callable[[M], M]) -> None:
        self.original = model
        self._transforms: dict[str, Callable[[M], M]] = {
            "fp8": fp8,
            "int8": int8,
            "fusion": fuse,
            "aoti": lambda module: aoti(module, store=store),
            **transforms,
        }
        self._built: Cache[tuple[str, ...], M | str] = Cache("transform")

    def in_order(self, names: Iterable[str]) -> Variants[M]:
        """Apply the transforms in this order. By default any of your own come after `aoti`."""
        self._transforms = {name: self._transforms[name] for name in names}
        return self

    def __getitem__(self, options: Options) -> M:
        model = self.original
        applied: tuple[str, ...] = ()
        for name in self._transforms:
            if not getattr(options, name):
                continue
            key = (*applied, name)
            outcome = self._built.get(key, partial(self._attempt, name, model))
            if isinstance(outcome, str):
                tally.skip(name, outcome)
            else:
                model, applied = outcome, key
        return model

    def _attempt(self, name: str, model: M) -> M | str:
        try:
            return self._transforms[name](model)
        except hardware.Unavailable as reason:
            if hardware.out_of_memory(reason):
                raise reason.__cause__ or reason from None
            return str(reason)
