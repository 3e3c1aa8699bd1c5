"""Self-attention over the window under `fusion` and `fp8_attention`. Splits are as `merge_heads` takes them."""

from __future__ import annotations

from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from optim import hardware, kernels
from optim.kernels.fp8_attention.reference import TILE
from optim.measure import tally
from optim.quantisation.w8a8 import row_kernels

KV_SPLITS = 2
FP8_PROGRAMS, FP8_SPLITS = 1584, 4
"""Four waves on an H100, and the most splits. They are the same on every card, as they decide how sums are rounded."""


def splits(q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor | None]:
    """On Hopper, the 444 tiles of 832x480 fill 132 multiprocessors 3.4 times over, so the last wave is mostly idle.

    Where it saves half a wave, the keys are split, and the kernel that follows joins the halves for nothing.
    """
    hopper = q.is_cuda and q.dtype == torch.bfloat16 and hardware.capability(q.device) == (9, 0)
    if not hopper or keys.shape[1] % KV_SPLITS:
        return F.scaled_dot_product_attention(q[:, None], keys[:, None], values[:, None]).contiguous(), None
    waves = len(q) * ceil(q.shape[1] / 128) / torch.cuda.get_device_properties(q.device).multi_processor_count
    count = KV_SPLITS if ceil(waves * KV_SPLITS) < ceil(waves) * KV_SPLITS else 1
    split = q[:, None].expand(-1, count, -1, -1), keys.unflatten(1, (count, -1)), values.unflatten(1, (count, -1))
    kv_splits, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*split, None, True)
    return kv_splits.contiguous(), log_sums.reshape(kv_splits.shape[:3]).contiguous()


def fp8_splits(q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    tally.count("fp8_attention")
    count = min(ceil(FP8_PROGRAMS / (len(q) * ceil(q.shape[1] / 64))), FP8_SPLITS, ceil(keys.shape[1] / TILE))
    return kernels.for_tensor(q, "fp8_attention").attend(q.contiguous(), keys, values, count)


def fp8(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return row_kernels(q).merge_heads(*fp8_splits(q, keys, values), False)[0]
