"""How much of the GPU is left."""

from __future__ import annotations

import torch


def available_bytes(device: torch.device) -> float:
    """What this process could still allocate, within any cap that it has been given."""
    if device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(device)
    cap = torch.cuda.get_per_process_memory_fraction(device.index) * total
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)
