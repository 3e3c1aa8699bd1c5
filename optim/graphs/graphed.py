"""The two graph switches: replay a fixed-shape step as a CUDA graph."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from optim import hardware
from optim.cache import Cache
from optim.graphs import driver
from optim.measure import tally
from optim.options import Options

log = logging.getLogger(__name__)
R = TypeVar("R")


@dataclass
class _Capture:
    graph: torch.cuda.CUDAGraph
    args: list[Any]
    outputs: Any
    recorded: tally.Tally
    pool_bytes: int = 0


class Graphed(Generic[R]):
    """Wraps a step function. Its first call with given shapes runs eagerly and is then captured; the rest replay.

    Capturing executes nothing, so the step runs exactly once per call and may advance a live cache.
    Tensor arguments are copied in and results are copied out, so the step must not write to the former.
    Any other argument, such as a cache, is state: it selects the graph, and its tensors must stay in place.
    Python side effects of the step are not replayed.

    At most `limit` graphs are kept; further shapes run eagerly. Replays are tallied under `switch`.
    With `one_pool` they share their working memory, as the buckets of a batch should, and must run on one stream.
    """

    def __init__(
        self,
        step: Callable[..., R],
        switch: str = "steady_graph",
        *,
        enabled: bool = True,
        limit: int = 8,
        one_pool: bool = False,
    ) -> None:
        self.step, self.switch, self.enabled, self.limit = step, switch, enabled, limit
        self.one_pool = one_pool
        self._captures: Cache[tuple[Any, ...], _Capture | str] = Cache("capture")

    def under(self, options: Options) -> Callable[..., R]:
        """The step as `options` want it: graphed if they have this one's switch on, and otherwise eager."""
        return self if getattr(options, self.switch) else self._eager

    def __call__(self, *args: Any) -> R:
        if not self.enabled:
            return self._eager(*args)
        key = tuple((arg.shape, arg.dtype, arg.device) if isinstance(arg, Tensor) else arg for arg in args)
        capture = self._captures.peek(key) or self._obstacle(args)
        if capture is None:
            return self._run_and_capture(key, args)
        if isinstance(capture, str):
            tally.skip(self.switch, capture)
            return self._eager(*args)
        for static, arg in zip(capture.args, args, strict=True):
            if isinstance(arg, Tensor):
                static.copy_(arg)
        capture.graph.replay()
        tally.repeat(capture.recorded)
        self._count_launches(capture)
        return pytree.tree_map_only(Tensor, Tensor.clone, capture.outputs)

    @property
    def _label(self) -> str:
        return getattr(self.step, "__name__", type(self.step).__name__)

    def _count_launches(self, capture: _Capture) -> None:
        if (launches := _census()) is not None:
            copies = sum(isinstance(leaf, Tensor) for leaf in (*capture.args, *pytree.tree_leaves(capture.outputs)))
            launches[self._label] = (driver.count_nodes(capture.graph) + copies, 1 + copies)

    def _obstacle(self, args: tuple[Any, ...]) -> str | None:
        if not _on_gpu(args):
            return "CUDA graphs need a GPU"
        if len(self._captures) >= self.limit:
            return f"{self._label} already has its limit of {self.limit} graphs, so a new shape ran eagerly"
        return None

    def _eager(self, *args: Any) -> R:
        if (launches := _census()) is None or self._label in launches or not _on_gpu(args):
            return self.step(*args)
        with _side_stream():
            result = self.step(*args)
            kernels = driver.count_nodes(_capture(self.step, args).graph)
        launches[self._label] = (kernels, kernels)
        return result

    def _run_and_capture(self, key: tuple[Any, ...], args: tuple[Any, ...]) -> R:
        results: list[R] = []

        def build() -> _Capture | str:
            with _side_stream():
                results.append(self.step(*args))
                return self._attempt(args)

        try:
            capture = self._captures.get(key, build)
        except RuntimeError as error:
            if not (results and hardware.out_of_memory(error)):
                raise
            capture = f"the GPU had no room for a graph of {self._label}"  # the next call tries again
            (tally.current() or tally.Tally()).short_of_memory = True
        if isinstance(capture, str):
            tally.skip(self.switch, capture)
        elif cost := self._captures.cost(key):
            cost.gpu_bytes += capture.pool_bytes
            capture.recorded.used.add(cost)
            self._count_launches(capture)  # a short run may end before its first replay
        return results[0]

    def _attempt(self, args: tuple[Any, ...]) -> _Capture | str:
        reserved = torch.cuda.memory_reserved()
        others = [other for other in self._captures.values() if self.one_pool and isinstance(other, _Capture)]
        try:
            capture = _capture(self.step, args, others[0].graph.pool() if others else None)
            _chain(capture)
            capture.graph.instantiate()
        except RuntimeError as error:
            _release_generator()
            if hardware.out_of_memory(error):
                raise
            log.exception("Could not capture %s", self._label)
            return f"{self._label} could not be captured ({tally.summary(error)})"
        capture.pool_bytes = max(0, torch.cuda.memory_reserved() - reserved)
        capture.recorded.counts[self.switch] += 1
        return capture


def _capture(step: Callable[..., Any], args: tuple[Any, ...], pool: Any = None) -> _Capture:
    static = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    # Not `torch.cuda.graph`, which empties the allocator's cache each time. A collection during capture
    # could destroy an older graph, and that would invalidate this one.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with tally.aside() as recorded:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = step(*static)
            finally:
                graph.capture_end()
    finally:
        if collecting:
            gc.enable()
    return _Capture(graph, static, outputs, recorded)


def _release_generator() -> None:
    """A capture that CUDA has invalidated leaves torch's generator in capture mode, until another capture ends."""
    with suppress(RuntimeError):
        _capture(torch.neg, (torch.zeros(1, device="cuda"),))


def _chain(capture: _Capture) -> None:
    recorded = capture.recorded
    if not any(recorded.counts[name] for name in ("fusion", "fp8", "int8")):
        return
    if reason := hardware.dependent_launch_obstacle(torch.device("cuda", torch.cuda.current_device())):
        recorded.skipped["dependent_launch"] = reason
    elif chained := driver.chain_kernels(capture.graph):
        recorded.counts["dependent_launch"] = chained


def _census() -> dict[str, tuple[int, int]] | None:
    active = tally.current()
    return active.launches if active else None


def _on_gpu(args: tuple[Any, ...]) -> bool:
    return any(isinstance(arg, Tensor) and arg.is_cuda for arg in args)


@contextmanager
def _side_stream() -> Iterator[None]:
    """The default stream cannot be captured. The eager call runs here too, so libraries set up for this stream."""
    main, side = torch.cuda.current_stream(), _stream(torch.cuda.current_device())
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
