"""The add + RMSNorm kernel: against its reference on a GPU and in Triton's interpreter, and cross-compiled."""

import pytest
import torch

from optim.kernels.decode import add_norm_reference as reference
from tests.helpers import relative_error

pytest.importorskip("triton")
from optim.kernels.decode import add_norm as kernel
from tests.optim.kernels.harness import INTERPRETED, PLACES, TOLERANCE, build, interpreted


@pytest.mark.skipif(INTERPRETED, reason="this is that process")
def test_the_kernel_passes_in_the_interpreter():
    assert "16 passed" in interpreted(f"{__file__}::test_add_norm")


@pytest.mark.parametrize("place", PLACES, ids=str)
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("added", "wide_weight"), [(True, False), (False, False), (True, True), (False, True)])
def test_add_norm(place, centred, added, wide_weight):
    device, dtype = place
    residual, delta = ((torch.randn(3, 2, 72) * 3).to(dtype).transpose(0, 1) for _ in range(2))
    given = (delta if added else None, residual, torch.randn(72).to(torch.float32 if wide_weight else dtype))
    there = [None if tensor is None else tensor.to(device, copy=True) for tensor in given]
    normed, total = kernel.add_norm(*there, 0.5, centred=centred)
    expected, expected_total = reference.add_norm(*given, 0.5, centred=centred)
    assert (normed.dtype, normed.shape) == (expected.dtype, expected.shape)
    assert relative_error(normed.cpu(), expected) < TOLERANCE[dtype] / (10 if INTERPRETED else 2)
    assert torch.equal(total.cpu(), expected_total)
    assert torch.equal(there[1].cpu(), residual)


@pytest.mark.parametrize("architecture", [90, 120])
@pytest.mark.parametrize(("added", "centred"), [(True, False), (True, True), (False, False)])
def test_it_cross_compiles_and_writes_nothing_before_the_wait(architecture, added, centred, monkeypatch):
    built = []

    def launch(function, grid, *tensors, **constants):
        built.append(build(function, tensors, {**constants, "CHAINED": True}, architecture))

    monkeypatch.setattr(kernel, "launch", launch)
    rows = torch.zeros(5, 2560, dtype=torch.bfloat16)
    kernel.add_norm(rows if added else None, rows, rows[0], 1e-6, centred=centred)
    before, after = built[0].asm["ptx"].split("griddepcontrol.wait")
    assert built[0].asm["cubin"]
    assert "st.global" not in before
    assert after.count("ld.global") >= (1 + added) * before.count("ld.global")
    assert "st.global" in after
