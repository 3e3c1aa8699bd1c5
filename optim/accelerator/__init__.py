"""`accelerate`: the switches on someone else's model or pipeline, called as before."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic

from optim.accelerator import pipelines, transforms
from optim.accelerator.form import Shared, form, merging_apart, plain
from optim.accelerator.pipelines import P
from optim.aot.store import Store
from optim.options import Options

Use = Options | str | Iterable[str]


def accelerate(model: P, use: Use = "all", *, store: Store | None = None, keep_originals: bool = True) -> P:
    """A clone of a model or a pipeline, over the same weights, that runs under the switches in `use`.

        fast = optim.accelerate(pipe, "all")
        image = fast("A lighthouse at dusk.").images[0]

    Nothing is built until the first call, so on ZeroGPU this can run at import. A switch that does not fit the model,
    the machine or a call is left out, and the tally says why.

    Without `keep_originals`, the linears of `model` itself become 8-bit now, one at a time, which frees their weights.
    """
    options = _parsed(use)
    if not keep_originals:
        if not (options.fp8 or options.int8):
            raise ValueError("keep_originals=False keeps only the 8-bit weights, so it needs fp8 or int8.")
        for name, part in pipelines.components(model).items():
            if not pipelines.unsuited(model, name):
                transforms.quantise_in_place(part, "fp8" if options.fp8 else "int8")
    return Accelerator(model, store, cloned=False).under(options)


class Accelerator(Generic[P]):
    """Makes clones of one model or pipeline under different switches, which share all that is built for them."""

    def __init__(self, model: P, store: Store | None = None, *, cloned: bool = True) -> None:
        """Unless it is `cloned` now, later changes to `model` reach the forms that are made after them."""
        self.model = pipelines.rebuilt(model, lambda _, part: plain(part)) if cloned else model
        self._shared = {name: Shared(store) for name in pipelines.components(model)}

    def under(self, use: Use) -> P:
        model, options = self.model, _parsed(use)
        fast = pipelines.rebuilt(
            model, lambda name, part: form(part, self._shared[name], options, name, pipelines.unsuited(model, name))
        )
        return merging_apart(fast)  # a pipeline merges into its text encoders' layers itself


def _parsed(use: Use) -> Options:
    return use if isinstance(use, Options) else Options.parse(use)
