"""The plan of a step: all that the host tells the device about it, sent as one array of numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the work that is queued there."""
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def upload_plan(
    parts: Sequence[np.ndarray], rows: int, draws: np.ndarray, device: torch.device
) -> tuple[Tensor, Tensor]:
    """`parts` [4, any] end to end and padded to `rows`, and each `DRAW` of `draws` [samplers, streams] as int64."""
    padding = np.zeros((4, rows - sum(part.shape[1] for part in parts)), np.int64)
    padding[1] = -1
    plan = upload(np.concatenate((np.hstack([*parts, padding]), draws.view(np.int64)), axis=None), device)
    return plan[: 4 * rows].view(4, rows), plan[4 * rows :].view(*draws.shape, draws.itemsize // 8)


def places(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The `row` and the `slot` of each stream."""
    halves = draws.view(torch.int32)[0]
    return halves[:, -2], halves[:, -1]
