"""Reading and editing a captured graph through the CUDA driver, which torch does not expose.

Dependent launch is switched on here, on the graph's edges, rather than at each launch. That way it also reaches
kernels launched from inside an AOTI package, whose launcher has no such option.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache
from typing import Any

import torch

CHAINED_PREFIX = b"chained_"
KERNEL_NODE = 0


class _Edge(ctypes.Structure):
    """CUgraphEdgeData. All zeros is an ordinary dependency."""

    _fields_ = (("from_port", c_ubyte), ("to_port", c_ubyte), ("type", c_ubyte), ("reserved", c_ubyte * 5))


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (("function", c_void_p), ("geometry", c_uint * 7), ("rest", c_void_p * 4))


def count_nodes(graph: torch.cuda.CUDAGraph) -> int:
    """The kernels, copies and fills in a graph captured with `keep_graph=True`."""
    count = c_size_t()
    _call("cuGraphGetNodes", c_void_p(graph.raw_cuda_graph()), None, byref(count))
    return count.value


def chain_kernels(graph: torch.cuda.CUDAGraph) -> int:
    """Let each `chained_*` kernel start before the kernel ahead of it ends. Returns how many now do."""
    handle, count = c_void_p(graph.raw_cuda_graph()), c_size_t()
    _call("cuGraphGetEdges_v2", handle, None, None, None, byref(count))
    if not count.value:
        return 0
    sources, targets, edges = (c_void_p * count.value)(), (c_void_p * count.value)(), (_Edge * count.value)()
    _call("cuGraphGetEdges_v2", handle, sources, targets, edges, byref(count))
    chained = 0
    for source, target, edge in zip(map(c_void_p, sources), map(c_void_p, targets), edges, strict=True):
        if edge.type == 0 and _is_kernel(source) and _is_chained(target):
            ends = (handle, byref(source), byref(target))
            _call("cuGraphRemoveDependencies_v2", *ends, byref(edge), c_size_t(1))
            _call("cuGraphAddDependencies_v2", *ends, byref(_Edge(from_port=1, type=1)), c_size_t(1))
            chained += 1
    return chained


def _is_kernel(node: c_void_p) -> bool:
    kind = c_int()
    _call("cuGraphNodeGetType", node, byref(kind))
    return kind.value == KERNEL_NODE


def _is_chained(node: c_void_p) -> bool:
    launch, name = _KernelNode(), c_char_p()
    # The driver cannot describe every library's kernels, and any that it cannot is not one of ours.
    return (
        _is_kernel(node)
        and _driver().cuGraphKernelNodeGetParams_v2(node, byref(launch)) == 0
        and bool(launch.function)
        and _driver().cuFuncGetName(byref(name), c_void_p(launch.function)) == 0
        and (name.value or b"").startswith(CHAINED_PREFIX)
    )


def _call(function: str, *args: Any) -> None:
    if status := getattr(_driver(), function)(*args):
        raise RuntimeError(f"{function} failed with CUDA error {status}{' (out of memory)' * (status == 2)}")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
