"""What stays on the GPU. With too little memory free, the text encoder and the BF16 originals of FP8 layers do not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from optim import Options, Store, Variants, hardware
from optim.cache import Cache
from optim.clone import clone
from zerostream.weights.checkpoints import placed
from zerostream.workloads.video.fused import quantise, variants
from zerostream.workloads.video.model import VideoNetwork

ROOMY_BYTES = 30e9
"""What the full-size model needs with everything resident, and a margin."""


def available_bytes(device: torch.device) -> float:
    """What this process could still allocate, within any cap that it has been given."""
    if device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(device)
    cap = torch.cuda.get_per_process_memory_fraction(device) * total
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


class Forms:
    """`Variants` of a model that is placed when first needed. If `lean`, the FP8 ones do not keep the originals."""

    def __init__(self, place: Callable[[], VideoNetwork], device: torch.device, store: Store, lean: bool) -> None:
        self.place, self.device, self.store, self.lean = place, device, store, lean
        self._bases: Cache[bool, Variants[VideoNetwork]] = Cache("upload")

    def __getitem__(self, options: Options) -> VideoNetwork:
        if self.lean and options.fp8 and not hardware.fp8_obstacle(self.device):
            return self._bases.get(True, lambda: variants(quantise(self.place()), self.store))[
                replace(options, fp8=False)
            ]
        return self._bases.get(False, lambda: variants(self.place(), self.store))[options]


class Visiting(nn.Module):
    """A layer that lives on the host, and is copied to the device for each call."""

    def __init__(self, layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.visit = lambda: placed(layer, device, dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.visit()(*args, **kwargs)


class OffloadedEncoder(nn.Module):
    """UMT5, one layer on the device at a time. It computes what the resident encoder does, bit for bit."""

    def __init__(self, encoder: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.device, self.dtype = encoder.embed_tokens.weight.data, device, dtype
        self.stack = clone(encoder)
        self.stack.embed_tokens = nn.Identity()
        self.stack.block = nn.ModuleList(Visiting(layer, device, dtype) for layer in encoder.block)
        self.stack.final_layer_norm = placed(encoder.final_layer_norm, device, dtype)

    def forward(self, input_ids: Tensor) -> Any:
        return self.stack(inputs_embeds=self.table[input_ids.cpu()].to(self.device, self.dtype))
