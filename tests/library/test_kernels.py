"""Each Triton kernel against its torch reference: on a GPU, and on a CPU through Triton's interpreter.

The interpreter must be chosen before Triton is imported, so one test runs this file again in a process of its own.
"""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from optim import Sampling, rope
from optim.kernels import reference
from optim.quantise import FP8Linear
from optim.sampling import FORCING, INVALID, draw_noise, forcing_noise
from tests.helpers import ROOT, relative_error

pytest.importorskip("triton")
from optim.kernels import gpu

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter rounds BF16 wrongly, so float16 stands in for it there.
PLACES = [("cpu", torch.float32), ("cpu", torch.float16)]
if not INTERPRETED:
    PLACES = [pytest.param(("cuda", dtype), marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.fixture(params=PLACES, ids=str)
def like(request):
    device, dtype = request.param
    return torch.empty(0, device=device, dtype=dtype)


def on_cpu(value):
    if isinstance(value, tuple):
        return tuple(map(on_cpu, value))
    return value.cpu().clone() if isinstance(value, torch.Tensor) else value


@pytest.mark.skipif(INTERPRETED, reason="this is that process")
def test_the_kernels_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert " passed, 1 skipped" in done.stdout


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("shape", "rows", "features"),
    [((24, 72), 1, "norm"), ((12, 64), 1, "norm gated bias"), ((7, 200), 1, "residual bias"), ((16, 48), 2, "")],
)
def test_matvec(like, fp8, shape, rows, features):
    linear = nn.Linear(shape[1], shape[0], bias="bias" in features).to(like)
    operands = FP8Linear(linear).operands() if fp8 else (linear.weight, None, linear.bias)
    x = torch.randn(rows, shape[1]).to(like) * 3
    extras = {
        "norm": torch.randn(shape[1]).to(like) if "norm" in features else None,
        "residual": torch.randn(rows, shape[0]).to(like) if "residual" in features else None,
        "gated": "gated" in features,
        "eps": 0.5,
    }
    expected = reference.matvec(*on_cpu((x, *operands)), **{name: on_cpu(value) for name, value in extras.items()})
    assert relative_error(gpu.matvec(x, *operands, **extras).cpu(), expected) < TOLERANCE[like.dtype]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "capacity", "normed", "positions"),
    [(4, 2, 16, 16, True, (0, 1, 15)), (3, 1, 24, 2100, False, (0, 63, 64, 65, 1025, 2099))],
)
def test_attend(like, heads, kv_heads, width, capacity, normed, positions):
    cos, sin = (
        table.to(like) for table in rope.angles(torch.arange(capacity), rope.frequencies(width, 100), torch.float32)
    )
    norms = tuple(torch.randn(2, width).to(like)) if normed else None
    for position in positions:
        keys, values = (torch.randn(kv_heads, capacity, width).to(like) for _ in "kv")
        keys[:, position:] = values[:, position:] = torch.nan
        qkv = torch.randn(1, (heads + 2 * kv_heads) * width).to(like)
        given = (qkv, keys, values, torch.tensor([position], device=like.device), cos, sin, norms, 0.1)
        twin = on_cpu(given)
        assert relative_error(gpu.attend(*given).cpu(), reference.attend(*twin)) < TOLERANCE[like.dtype]
        for cache, expected in zip((keys, values), twin[1:3], strict=True):
            torch.testing.assert_close(cache.cpu(), expected, equal_nan=True, atol=4 * TOLERANCE[like.dtype], rtol=0.01)


def test_lookup(like):
    table = torch.randn(9, 72).to(like)
    for token in torch.tensor([0, 4, 8, INVALID], device=like.device).split(1):
        assert torch.equal(gpu.lookup(table, token.clone()), table[token])


def test_final_norm(like):
    given = (torch.randn(1, 72).to(like), torch.randn(72).to(like), 0.5, torch.tensor([6], device=like.device))
    expected = reference.final_norm(*on_cpu(given))
    assert relative_error(gpu.final_norm(*given).cpu(), expected) < TOLERANCE[like.dtype]
    assert given[-1].item() == 7


@pytest.mark.parametrize(
    "sampling", [Sampling(0.9, 50), Sampling(1.5, 0, 0.6), Sampling(2, 5, 0.8), Sampling(0), Sampling(1, 9999)]
)
def test_sample(like, sampling):
    generator, settings = torch.Generator().manual_seed(0), sampling.tensor(like.device)
    for _ in range(4 if INTERPRETED else 100):
        logits = (torch.randn(1, 300) * 2).to(like)
        logits[:, 200:250] = -torch.inf
        given = (logits, draw_noise((300,), generator).to(like.device), settings)
        assert gpu.sample(*given).item() == reference.sample(*on_cpu(given)).item()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sample_can_be_forced_and_reports_bad_logits(like):
    logits, settings = (torch.randn(1, 300) * 50).to(like), FORCING.tensor(like.device)
    noise = forcing_noise(logits.argmin(), 300)
    assert gpu.sample(logits, noise, settings) == logits.argmin()
    logits[0, 5] = torch.nan
    assert gpu.sample(logits, noise, settings).item() == INVALID
