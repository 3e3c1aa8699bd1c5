"""The `aoti` switch: compile one repeated block ahead of time, and run every layer through that package.

The block's weights are inputs of the package. So it holds none, loads once for any number of layers,
and needs no rebinding that a CUDA graph could miss.
"""

from __future__ import annotations

import logging
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from optim import hardware
from optim.aot import key as cache_key
from optim.aot import sizes, tracing
from optim.aot.describe import Indescribable
from optim.aot.key import CONSTANTS, signature
from optim.aot.loader import LoadedPackage
from optim.aot.store import Store, Target, digest
from optim.cache import Cache
from optim.clone import M, clone, saving_pretrained
from optim.measure import tally
from optim.quantisation.w8a8 import W8A8Linear

log = logging.getLogger(__name__)

TOLERANCE = {torch.float16: 5e-3, torch.bfloat16: 3e-2, torch.float8_e4m3fn: 0.1}
"""The relative error at which a package that is checked against its block is refused. For other types it is 1e-3."""

RANGES = 4
"""A block may branch on its sizes, as a GPU's attention does on whether a mask's length is a multiple of 8."""
REMEMBERED = 1024

_FLAT = (Tensor, *CONSTANTS)
_withheld: ContextVar[str | None] = ContextVar("withheld", default=None)


@dataclass
class _Runner:
    run: LoadedPackage
    recorded: tally.Tally
    trusted: bool
    """Its key covers all that the block can do."""
    dynamic: bool = False

    def arguments(self, leaves: Sequence[Any]) -> list[Tensor]:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return [tensor.contiguous() for tensor in tensors] if self.dynamic else tensors

    def serves(self, leaves: Sequence[Any]) -> bool:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return not self.dynamic or sizes.holds(self.run.notes["condition"], tensors)


@dataclass
class _Skip:
    reason: str
    outdated: Callable[[], bool] = lambda: False
    final: bool = False
    """A package for exact sizes would do no better."""


class CompiledBlock(nn.Module):
    """Runs `block` through the package for the arguments at hand, which is loaded or compiled on first use.

    AOTI checks no shapes and freezes Python values, so each distinct signature gets a package of its own. If the
    block is `dynamic`, signatures that differ only in their sizes share one. If there is none to be had, the block
    runs as it is and the tally says why.
    """

    def __init__(
        self, block: nn.Module, store: Store, runners: Cache[Any, Any] | dict[Any, Any], dynamic: bool = False
    ) -> None:
        """Blocks that are given the same `runners` load each package once between them."""
        super().__init__()
        self.block, self.store, self.dynamic = block, store, dynamic
        self.runners = runners if isinstance(runners, Cache) else runners.setdefault(Cache, Cache())
        weights = cache_key.tensors_of(block)
        self.names, self.weights = list(weights), [weight.detach() for weight in weights.values()]
        self._chosen: dict[Any, _Runner | _Skip] = {}

    @property
    def structure(self) -> str:
        """The same for blocks that differ only in the values of their weights."""
        return digest(self.names, signature(self.weights), cache_key.settings(self.block))

    def train(self, mode: bool = True) -> CompiledBlock:
        if mode != self.block.training:  # a package freezes the mode
            self._chosen = {}
        return super().train(mode)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.block.state_dict(*args, **kwargs) if saving_pretrained() else super().state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Models read attributes of their layers, such as the kind of attention."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__"):
                raise
            return getattr(super().__getattr__("block"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves: Sequence[Any] = args
        nesting = None
        if kwargs or not all(isinstance(arg, _FLAT) for arg in args):  # flattening is slow, so only when needed
            leaves, nesting = pytree.tree_flatten((args, kwargs))
            if strangers := [type(leaf).__name__ for leaf in leaves if not isinstance(leaf, _FLAT)]:
                what = f"{type(self.block).__name__} was given a {strangers[0]}"
                tally.skip("aoti", f"{what}, and a package takes only tensors and plain values")
                return self.block(*args, **kwargs)
        if torch._C._is_any_autocast_enabled():
            tally.skip("aoti", "a package cannot follow autocast, so cast the model instead")
            return self.block(*args, **kwargs)
        if _recording():
            tally.skip("aoti", "hidden states or attentions were asked for, and a package does not record them")
            return self.block(*args, **kwargs)
        key = (signature(leaves), nesting)
        runner = self._chosen.get(key)
        if runner is None or (isinstance(runner, _Skip) and runner.outdated()):
            if hardware.capturing():  # nothing can be compiled, loaded or checked now
                runner = runner or _Skip("the model gives its blocks other arguments while a graph is captured")
            else:
                runner = self._chosen[key] = self._choose(leaves, nesting)
        if isinstance(runner, _Skip):
            tally.skip("aoti", runner.reason)
            return self.block(*args, **kwargs)
        tally.repeat(runner.recorded)
        return runner.run([*self.weights, *runner.arguments(leaves)])

    def _choose(self, leaves: Sequence[Any], nesting: pytree.TreeSpec | None) -> _Runner | _Skip:
        """The first package whose range has these sizes, and failing that one for these alone."""
        if len(self._chosen) >= REMEMBERED:
            self._chosen.clear()
        for number in range(RANGES if self.dynamic else 0):
            ranged = self._chosen.get(key := (sizes.family(leaves), nesting, number))
            if ranged is None or (isinstance(ranged, _Skip) and ranged.outdated()):
                ranged = self._find(leaves, nesting, number)
            if isinstance(ranged, _Skip) or ranged.serves(leaves):  # otherwise it may not have been checked
                self._chosen[key] = ranged
                break
        else:
            return self._find(leaves, nesting, None)
        if isinstance(ranged, _Runner) or ranged.final:
            return ranged
        refused, exact = ranged, self._find(leaves, nesting, None)
        if isinstance(exact, _Skip):
            return _Skip(exact.reason, lambda: refused.outdated() or exact.outdated())
        return exact

    def _find(self, leaves: Sequence[Any], nesting: pytree.TreeSpec | None, number: int | None) -> _Runner | _Skip:
        """The package for the range of that `number`, or with None for exact sizes.

        The block is described now, and not when it was wrapped, because now is when it may be traced.
        """
        label, dynamic = cache_key.label(self.block), number is not None
        given = (sizes.family(leaves), number) if dynamic else signature(leaves)
        layout = None if nesting is None else pytree.tree_unflatten(range(len(leaves)), nesting)
        try:
            name = f"{label}-{digest(self.structure, given, layout)}"
            code = cache_key.code_version(self.block)
        except (Indescribable, RecursionError) as error:
            what = error if isinstance(error, Indescribable) else "holds values that are nested too deeply"
            return _Skip(f"{label} {what}, so there is no telling which package is its own")
        if isinstance(known := self.runners.peek((name, code)), _Skip) and known.outdated():
            self.runners.discard((name, code))
        runner = self.runners.get((name, code), lambda: self._obtain(name, code, leaves, nesting, dynamic))
        if isinstance(runner, _Skip) or runner.trusted or not runner.serves(leaves):
            return runner
        if not self._agrees(runner, leaves, nesting):
            reason = f"the package for {label} differs from the block, which depends on something outside its key"
            return _Skip(reason, final=True)
        return runner

    @torch.no_grad()
    def _agrees(self, runner: _Runner, leaves: Sequence[Any], nesting: pytree.TreeSpec | None) -> bool:
        """Run both, and compare what they return and, on copies, what they write."""
        tensors = [*self.weights, *runner.arguments(leaves)]
        forms = tracing.Weightless(self.block, self.names, leaves, nesting), lambda *given: runner.run(list(given))
        results = []
        for form in forms:
            written = [] if runner.dynamic else list(map(tracing.strided_copy, tensors))
            with tally.aside():
                results.append(pytree.tree_leaves((form(*written or tensors), written)))
        # Where activations are rounded to FP8, a change in the last bit of one can move it by a whole step.
        rounds = any(isinstance(part, W8A8Linear) for part in self.block.modules())
        close = partial(_close, coarsest=torch.float8_e4m3fn if rounds else None)
        return len(results[0]) == len(results[1]) and all(map(close, results[1], results[0]))

    def _obtain(
        self, name: str, code: str, leaves: Sequence[Any], nesting: pytree.TreeSpec | None, dynamic: bool
    ) -> _Runner | _Skip:
        store, label = self.store, cache_key.label(self.block)
        recorded, skip = tally.Tally(), _Skip("")
        try:
            device = next(value for value in (*self.weights, *leaves) if isinstance(value, Tensor)).device
            target = Target(hardware.architecture(device), str(torch.__version__), code)
            stored, held = store.watch(name, target), _withheld.get()
            skip.outdated = stored
            package = store.find(name, target)
            if package is None:
                refusal = store.refusal(name, target)
                problem = f"the package for {label} {refusal}" if refusal else f"no package is built for {label}"
                if obstacle := hardware.aoti_obstacle(device) if store.compile else "compiling is turned off":
                    skip.reason = f"{problem}, and {obstacle}"
                    return skip
                if held:
                    return _Skip(held, lambda: _withheld.get() != held or stored())
                build = partial(tracing.build, self.block, dynamic=True) if dynamic else self._compile
                with tally.setup("compile") as cost:
                    package = store.add(name, target, partial(build, leaves, nesting))
                recorded.used.add(cost)
                if refusal:
                    tally.skip("package", f"the one stored for {label} {refusal}, so a new one was compiled")
            with tally.setup("load") as cost:
                run = LoadedPackage(package.path)
        except tracing.Unfit as error:
            return _Skip(f"{label} {error}, which a package cannot do", final=not isinstance(error, tracing.Writes))
        except Exception as error:
            if hardware.out_of_memory(error) or isinstance(error, MemoryError):
                raise
            log.exception("AOTI failed for %s", name)
            skip.reason = f"{label} did not compile or load ({tally.summary(error)})"
            return skip
        recorded.used.add(cost)
        recorded.counts = Counter({**package.counts, "aoti": 1})
        recorded.skipped = run.notes.get("skipped", {})
        return _Runner(run, recorded, cache_key.is_complete(self.block), dynamic)

    def _compile(self, leaves: Sequence[Any], nesting: pytree.TreeSpec | None, path: Path) -> dict[str, int]:
        return tracing.build(self.block, leaves, nesting, path, dynamic=False)


@contextmanager
def withheld(reason: str | None) -> Iterator[None]:
    """With a reason, blocks use the packages that there are, and compile none."""
    token = _withheld.set(reason)
    try:
        yield
    finally:
        _withheld.reset(token)


def aoti(
    model: M,
    blocks: str | Collection[str] | None = None,
    store: Store | None = None,
    *,
    dynamic: bool = False,
    loaded: Cache[Any, Any] | None = None,
) -> M:
    """A clone of `model` whose repeated blocks run compiled. Apply it last, once the model is on its device.

    The blocks are the members of every `nn.ModuleList` whose dotted name ends in `blocks`. Without that, they are
    the classes that the model lists in `_repeated_blocks`, as diffusers' do, or else the lists called `layers`.
    A collection names the blocks themselves.

    With `dynamic`, one package serves every size that the block's code allows. Models that are given the same
    `loaded` load each package once between them.
    """
    store = store or Store()
    runners: Cache[Any, _Runner | _Skip] = Cache() if loaded is None else loaded
    listed = (getattr(module, "_repeated_blocks", None) or () for module in model.modules())
    classes = {name for names in listed for name in names} if blocks is None else set()
    suffix = "layers" if blocks is None else blocks

    def is_block(name: str, module: nn.Module) -> bool:
        if not isinstance(suffix, str):
            return name in suffix
        if classes:
            return type(module).__name__ in classes or isinstance(module, CompiledBlock)
        parent = name.rpartition(".")[0]
        return f".{parent}".endswith(f".{suffix}") and isinstance(model.get_submodule(parent), nn.ModuleList)

    found = {name for name, module in model.named_modules() if name and is_block(name, module)}
    if not found:
        wanted = f"{' or '.join(sorted(classes))} (its _repeated_blocks)" if classes else f"nn.ModuleList {suffix!r}"
        lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
        hint = f" Its lists include {', '.join(map(repr, sorted(lists, key=len)[:3]))}." if lists else ""
        raise ValueError(f"aoti found no {wanted} in {type(model).__name__}.{hint}")
    # A block inside another is compiled as part of it.
    outermost = {name for name in found if not any(name.startswith(f"{other}.") for other in found)}
    if any(isinstance(model.get_submodule(name), CompiledBlock) for name in outermost):
        raise ValueError(f"aoti has already been applied to the blocks of this {type(model).__name__}.")
    wrapped = partial(CompiledBlock, store=store, runners=runners, dynamic=dynamic)
    return clone(model, lambda name, module: wrapped(module) if name in outermost else None)


def _recording() -> bool:
    """Whether transformers is collecting outputs, which it does through hooks inside the blocks."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return bool(collector is not None and collector.get())


def _close(found: Any, expected: Any, coarsest: torch.dtype | None) -> bool:
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        return type(found) is type(expected) and found == expected
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in (found, expected))
    ours, theirs = (tensor.float().nan_to_num().clamp(-1e12, 1e12) for tensor in real)  # a mask holds infinities
    return bool((ours - theirs).norm() <= TOLERANCE.get(coarsest or expected.dtype, 1e-3) * theirs.norm())
