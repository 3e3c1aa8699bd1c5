"""Getting weights onto the GPU quickly. On ZeroGPU every cold worker pays for this out of a visitor's quota."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

LANES = 8
PIECE_BYTES = 8 * 2**20


def upload(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Copies on `device`. The driver stages pageable memory on one thread, so several lanes do that here instead."""
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in tensors.items()}
    copies = {}
    pieces: list[tuple[Tensor, ...]] = []
    for name, tensor in tensors.items():
        if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= PIECE_BYTES // 8:
            copies[name] = torch.empty_like(tensor, device=device)
            pieces += zip(*(_as_bytes(whole).split(PIECE_BYTES) for whole in (tensor, copies[name])), strict=True)
        else:
            copies[name] = tensor.to(device)
    torch.cuda.synchronize(device)  # the lanes write to memory that earlier work may have been using
    with ThreadPoolExecutor(LANES) as pool:
        lanes = [pool.submit(_carry, pieces[lane::LANES], device) for lane in range(LANES)]
        _wake_libraries(device)
    for lane in lanes:
        lane.result()
    return copies


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def _carry(pieces: Sequence[tuple[Tensor, ...]], device: torch.device) -> None:
    with torch.cuda.stream(torch.cuda.Stream(device)):
        staging = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
        for source, target in pieces:
            staging.numpy()[: len(source)] = source.numpy()
            target.copy_(staging[: len(source)])


def _wake_libraries(device: torch.device) -> None:
    """cuBLAS takes a tenth of a second to start, which can pass while the weights travel."""
    square = torch.ones(64, 64, device=device, dtype=torch.float16)
    torch.mm(square, square)
