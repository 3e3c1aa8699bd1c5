"""Reading a result on the host without draining the GPU's queue."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from optim.layers.sampling import INVALID
from zerostream.core.errors import RunError

NOT_FINITE = "The model's logits are not finite: the checkpoint is damaged, or its values overflowed."


class Readback:
    """Starts a copy to the host. `wait` waits for that copy alone, not for work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._host

    def tokens(self) -> list[int]:
        tokens: list[int] = self.wait().flatten().tolist()
        if INVALID in tokens:
            raise RunError(NOT_FINITE)
        return tokens


def one_ahead(drawn: Iterator[Readback]) -> Iterator[Readback]:
    """After the first token, queue each step before reading the last one's, so that the GPU never waits for the host.

    Eager steps do without: the host is their bottleneck, and this would only make every token late.
    """
    yield next(drawn)
    waiting = next(drawn, None)
    while waiting is not None:
        ready, waiting = waiting, next(drawn, None)
        yield ready
