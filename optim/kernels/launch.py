"""Launching a kernel, and its side of dependent launch.

A kernel named `chained_*` promises to call `wait_for_producer` before it writes anything, and before it reads
anything that the kernel just ahead of it wrote. `optim.graphs.driver` then lets it start early inside a graph,
so that it loads its weights while its producer is still running.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch.library import wrap_triton

from optim import hardware
from optim.cache import Cache

_compiled: Cache[tuple[Any, ...], object] = Cache("kernel", pinned=True)


# Waits for the kernel ahead, lets the next one start, and returns 0. Add that 0 to every later address.
# `tl.extra.cuda.gdc_wait` is declared impure, which stops torch.export from seeing what a kernel writes.
# This is declared pure, and the addresses that depend on its result keep it in order instead.
@triton.jit
def wait_for_producer(CHAINED: tl.constexpr):
    if CHAINED:
        zero = tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], tl.int32, True, 1
        )
        return zero * 16  # a multiple of 16, so that loads are still known to be aligned
    else:
        return 0


# Lets the next kernel start at once, and returns 0 as above. It is for a kernel too short to cover the next one's
# loads, and only where that one reads nothing but weights before its own wait.
@triton.jit
def release_consumer(CHAINED: tl.constexpr):
    if CHAINED:
        zero = tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; mov.u32 $0, 0;", "=r", [], tl.int32, True, 1
        )
        return zero * 16
    else:
        return 0


def launch(kernel: Any, grid: tuple[int, ...], *tensors: Any, **constants: Any) -> None:
    """Run `kernel`, or trace it during export. The first launch of each specialisation is set-up."""
    constants["CHAINED"] = hardware.dependent_launch_obstacle(tensors[0].device) is None
    if torch.compiler.is_exporting():
        wrap_triton(kernel)[grid](*tensors, **constants)
        return
    key = (kernel.fn, tensors[0].dtype, *constants.values())
    if _compiled.peek(key):
        kernel[grid](*tensors, **constants)
    _compiled.get(key, lambda: kernel[grid](*tensors, **constants) or True)


def power_of_two(n: int) -> int:
    """`triton.next_power_of_2`, without its microseconds of overhead on every launch."""
    return 1 << (n - 1).bit_length()
