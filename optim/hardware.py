"""What a device can do. Each `*_obstacle` gives the reason a feature cannot run, or None."""

from __future__ import annotations

import os
import platform
import shutil
from functools import cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import torch
from torch import nn


class Unavailable(RuntimeError):
    """An optimisation cannot be applied here. The message is the reason."""


_FULL = ("out of memory", "NVML_SUCCESS", "_STATUS_ALLOC_FAILED")
"""How CUDA and Triton, a MIG slice, and cuBLAS and cuDNN say it, each in a plain RuntimeError."""


def capturing() -> bool:
    """Whether this thread is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def out_of_memory(error: BaseException | None) -> bool:
    """Whether the GPU was full. That passes, so it must never be remembered as a reason for a switch to fail."""
    while error is not None:
        said = isinstance(error, RuntimeError) and any(words in str(error) for words in _FULL)
        if said or isinstance(error, torch.OutOfMemoryError):
            return True
        error = error.__cause__ or error.__context__
    return False


def device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers())).device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def architecture(device: torch.device) -> str:
    """The instruction set that compiled code is built for."""
    if device.type == "cuda":
        return "sm_{}{}".format(*capability(device))
    return f"{platform.machine()}-{torch.backends.cpu.get_cpu_capability()}".lower()


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@cache
def shared_bytes(device: torch.device) -> int:
    """The shared memory that a program may have. Off a GPU, that of the smallest card."""
    if device.type != "cuda":
        return 99 * 1024
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def kernel_obstacle(device: torch.device) -> str | None:
    """Off the GPU the kernels' torch references run, and need nothing."""
    if device.type != "cuda":
        return None
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not _has_compiler("CC", "gcc", "clang"):
        return "Triton needs a C compiler, and none was found"
    return _older_than((7, 0), "Triton", device)


def fp8_obstacle(device: torch.device) -> str | None:
    return kernel_obstacle(device) or _older_than((8, 9), "FP8", device)


def aoti_obstacle(device: torch.device) -> str | None:
    if not _has_compiler("CXX", "g++", "clang++"):
        return "no C++ compiler was found"
    if device.type == "cuda" and not _has_cuda_headers():
        return "the CUDA toolkit was not found (install it, or set CUDA_HOME to the folder that has include/cuda.h)"
    return kernel_obstacle(device)


def bfloat16_obstacle(device: torch.device) -> str | None:
    return _older_than((8, 0), "BF16", device)


def tf32_obstacle(device: torch.device) -> str | None:
    return _older_than((8, 0), "TF32", device)


def dependent_launch_obstacle(device: torch.device) -> str | None:
    return _older_than((9, 0), "dependent launch", device) if device.type == "cuda" else "there is no GPU"


def _older_than(needed: tuple[int, int], feature: str, device: torch.device) -> str | None:
    if device.type != "cuda" or capability(device) >= needed:
        return None
    return "{} needs compute capability {}.{}, and this GPU has {}.{}".format(feature, *needed, *capability(device))


def _has_cuda_headers() -> bool:
    """Looks where torch does. A runtime image has the folder and not the headers."""
    nvcc = shutil.which("nvcc")
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    home = Path(named or (Path(nvcc).parents[1] if nvcc else "/usr/local/cuda"))
    paths = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH")).split(os.pathsep)
    folders = (home / "include", *home.glob("targets/*/include"), *map(Path, filter(None, paths)))
    return any((folder / "cuda.h").is_file() for folder in folders)


def _has_compiler(variable: str, *defaults: str) -> bool:
    chosen = os.environ.get(variable)
    return any(shutil.which(name) for name in ([chosen] if chosen else defaults))
