"""FP8 attention: its reference against exact attention, and its kernels against both."""

import pytest
import torch
import torch.nn.functional as F

from optim.kernels.dit.reference import merge_heads
from optim.kernels.fp8_attention import reference
from tests.helpers import relative_error
from tests.optim.kernels.harness import INTERPRETED, PLACES, build, interpreted

pytest.importorskip("triton")
from optim.kernels.fp8_attention import gpu


def operands(tokens, length, size):
    """Keys and values have an offset in each channel, are larger in places, and lie in a longer window."""
    keys, values = torch.randn(2, 3, length + 40, size)
    values *= torch.linspace(0.2, 3, length + 40)[:, None]
    offsets = 10 * torch.randn(2, 3, 1, size)
    return torch.randn(3, tokens, size), keys + offsets[0], values + offsets[1]


def merged(run, q, keys, values, kv_splits):
    """Less the values' mean, which is easy to get right."""
    parts, log_sums = run.attend(q, keys[:, :-40], values[:, :-40], kv_splits)
    return merge_heads(parts.float(), log_sums, False)[0].cpu() - values[:, :-40].float().mean(1).flatten().cpu()


def exact(q, keys, values):
    q, keys, values = q.float().cpu(), keys[:, :-40].float().cpu(), values[:, :-40].float().cpu()
    return F.scaled_dot_product_attention(q, keys, values - values.mean(1, keepdim=True)).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(("length", "kv_splits"), [(5, 1), (256, 1), (700, 3)])
def test_smoothing_keeps_the_error_small_whatever_the_offsets(length, kv_splits):
    given = operands(70, length, 64)
    assert 0.01 < relative_error(merged(reference, *given, kv_splits), exact(*given)) < 0.08


@pytest.mark.parametrize(("length", "kv_splits"), [(72, 1), (256, 2), (700 if INTERPRETED else 18_720, 2)])
@pytest.mark.parametrize("place", PLACES, ids=str)
def test_kernels_match(place, length, kv_splits):
    q, keys, values = operands(70, length, 32 if length < 100 else 128)
    if place[1] == torch.bfloat16:  # its own rounding of an offset result would hide the rest
        values -= values.mean(1, keepdim=True)
    given = [part.to(*place) for part in (q, keys, values)]
    found = merged(gpu, *given, kv_splits)
    if INTERPRETED:  # its rounding to E4M3 loses the carry into the exponent, so a few values are halved
        assert relative_error(found, exact(*given)) < 0.25
    else:
        assert relative_error(found, exact(*given)) < 0.08
        assert relative_error(found, merged(reference, *(part.cpu() for part in given), kv_splits)) < 0.02


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_in_the_interpreter():
    assert "6 passed" in interpreted(f"{__file__}::test_kernels_match")


@pytest.mark.parametrize("architecture", [89, 90, 120])
def test_full_size_kernels_compile_and_touch_nothing_before_their_wait(architecture, monkeypatch):
    built = []

    def launch(kernel, grid, *arguments, **constants):
        built.append(build(kernel, arguments, {**constants, "CHAINED": architecture > 89}, architecture))

    monkeypatch.setattr(gpu, "launch", launch)
    gpu.attend(*torch.zeros(3, 12, 256, 128, dtype=torch.bfloat16))
    assert [compiled.metadata.shared <= 99 * 1024 for compiled in built] == [True, True]
    for compiled in built * (architecture > 89):
        before, _ = compiled.asm["ptx"].split("griddepcontrol.wait")
        assert not any(access in before for access in ("ld.global", "st.global", "cp.async"))
