"""Where kernels are tested: on a GPU, in Triton's interpreter, and cross-compiled for cards that are not here."""

import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter rounds BF16 wrongly, so float16 stands in for it there.
PLACES = [("cpu", torch.float32), ("cpu", torch.float16)]
if not INTERPRETED:
    PLACES = [pytest.param(("cuda", dtype), marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.float8_e4m3fn: "*fp8e4nv"}
POINTERS |= {torch.float16: "*fp16", torch.int32: "*i32", torch.bool: "*u1", torch.int8: "*i8"}


def interpreted(test):
    """What pytest prints for `test`. The interpreter must be chosen before Triton is imported, so in a new process."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def type_of(argument):
    if isinstance(argument, TensorDescriptor):
        return f"tensordesc<{POINTERS[argument.base.dtype][1:]}{argument.block_shape}>"
    return "i32" if isinstance(argument, int) else POINTERS[argument.dtype]


def build(kernel, arguments, constants, architecture):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
    types = [type_of(argument) for argument in arguments]
    signature = dict(zip(kernel.arg_names, types, strict=False))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")}
    source = ASTSource(kernel, {**signature, **dict.fromkeys(constants, "constexpr")}, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
