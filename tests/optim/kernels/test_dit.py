"""The block's Triton kernels against their references: on a GPU, in Triton's interpreter, and cross-compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from optim.kernels.dit import reference
from optim.kernels.dit.reference import Product
from optim.quantisation.w8a8 import W8A8Linear
from tests.helpers import randomised, relative_error
from tests.optim.kernels.harness import INTERPRETED, PLACES, TOLERANCE, build, interpreted

pytest.importorskip("triton")
from optim.kernels.dit import gelu_linear
from optim.kernels.dit import gpu as dit


def exercise(run, like, fp8, heads=3, size=32, wide=200, tokens=5):
    """Every form of every kernel, on the same random input at each call. Each result is a tuple of tensors."""
    generator, width = torch.Generator().manual_seed(1), heads * size

    def random(*shape, dtype=like.dtype):
        return torch.randn(shape, generator=generator).to(like.device, dtype)

    def product(columns):
        finishing = (random(tokens, dtype=torch.float32).exp(), random(columns)) if fp8 else ()
        return Product(random(tokens, columns), *finishing)

    found = {
        "gelu": run.activate(product(wide), gelu=True, quantise=fp8),
        "finish": run.activate(product(128)),
        "rms": (run.rms_norm(product(width), random(width), 1e-6),),
        "whole": run.merge_heads(random(heads, 1, tokens, size), None, fp8),
        "kv_splits": run.merge_heads(
            random(heads, 3, tokens, size), 3 * random(heads, 3, tokens, dtype=torch.float32), fp8
        ),
    }
    for name, delta, gate in (
        ("first", None, None),
        ("plain", product(width), None),
        ("gated", product(width), random(width)),
    ):
        total, found[name] = run.add_norm(
            random(tokens, width) + 2, delta, gate, random(width), random(width), 1e-6, fp8
        )
        found[f"{name} total"] = (total,)
    if fp8:
        norm = random(width), random(width), 1e-6, True, True
        found["by length"] = run.add_norm(random(tokens, width), None, None, *norm)[1]
        values, weight = ((20 * random(count, width)).to(torch.float8_e4m3fn) for count in (150, wide))
        scales = random(150, dtype=torch.float32).exp(), random(1, dtype=torch.float32).abs()[0] / (400 * width**0.5)
        bounds = torch.tensor([0.3, 4], device=like.device) * scales[1] * (400 * width**0.5)
        found["gelu linear"] = run.gelu_linear((values, scales[0]), weight, scales[1], 0.1 * random(wide), bounds)
    found["ahead"] = run.activate(product(wide), True, fp8, 9 * random(tokens, width))
    for runs in (1, tokens):
        gate, gain, shift = (random(runs, width, dtype=torch.float32) for _ in range(3))
        total, found[f"{runs} runs"] = run.add_norm(random(tokens, width), product(width), gate, gain, shift, 1e-6, fp8)
        found[f"{runs} runs total"] = (total,)
        found[f"{runs} runs added"] = (run.add(random(tokens, width), product(width), gate),)
    for batch, normed, turned in ((1, size, True), (tokens, width, True), (1, width, False), (1, 0, False)):
        out, turns = random(batch, tokens + 3, heads, size), random(tokens + 3, size // 2, 2, dtype=torch.float32)
        run.place_heads(product(width), random(normed) if normed else None, 1e-6, turns if turned else None, out, 2)
        found[f"placed {batch} {normed}"] = (out,)
    for rows in (0, 5, 32, 79, 80):
        text, length = random(2, heads, 80, size), torch.tensor([rows], device=like.device)
        found[f"prompt of {rows}"] = (run.attend_prompt(random(70, width), text, length),)
    found["turned"] = (cache := random(heads, 4, 70, size),)
    run.rotate_into(cache[:, 1, :, :12], random(heads, 70, 12), random(6, 2, dtype=torch.float32))
    keys, values = random(heads, 4 * tokens, size), random(heads, 4 * tokens, size)
    rotary = random(tokens, size // 2, 2, dtype=torch.float32)
    queries = run.split_heads(product(3 * width), random(width), random(width), 1e-6, rotary, keys, values)
    return {**found, "queries": (queries,), "keys": (keys,), "values": (values,)}


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("place", PLACES, ids=str)
def test_kernels_match_their_references(place, fp8):
    like = torch.empty(0, device=place[0], dtype=place[1])
    sizes = {} if INTERPRETED else {"heads": 12, "size": 128, "wide": 8960}
    found, expected = exercise(dit, like, fp8, **sizes), exercise(reference, like.cpu(), fp8, **sizes)
    for name, (values, *scale) in found.items():
        assert values.dtype == expected[name][0].dtype, name
        error = relative_error(values.cpu(), expected[name][0])
        if scale:
            assert relative_error(scale[0].cpu(), expected[name][1]) < TOLERANCE[like.dtype], name
        if scale and INTERPRETED:  # its rounding to E4M3 loses the carry into the exponent, so a few values are halved
            assert (values.float() == expected[name][0].float()).float().mean() > 0.9, name
        else:
            assert error < (1e-2 if scale else TOLERANCE[like.dtype]), name


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_in_the_interpreter():
    assert "4 passed" in interpreted(f"{__file__}::test_kernels_match_their_references")


@pytest.mark.parametrize("architecture", [90, 120])
def test_full_size_kernels_compile_and_touch_no_output_before_their_wait(architecture, monkeypatch):
    built = {}

    def launch(kernel, grid, *tensors, **constants):
        compiled = build(kernel, tensors, {**constants, "CHAINED": True}, architecture)
        assert compiled.metadata.shared <= 99 * 1024
        assert "st.global" not in compiled.asm["ptx"].split("griddepcontrol.wait")[0]
        built[kernel.fn.__name__] = compiled.asm["cubin"]

    for module in (dit, gelu_linear):
        monkeypatch.setattr(module, "launch", launch)
    exercise(dit, torch.empty(0, dtype=torch.bfloat16), True, heads=12, size=128, wide=8960)
    assert len(built) == 10
    assert all(built.values())


@pytest.mark.parametrize("outlier", [1, 30, 1000])
def test_a_scale_from_a_bound_loses_no_more_than_one_from_the_largest_value(outlier):
    """Trained models have a few channels, and a few weight rows, that are far larger than the rest."""
    linear, x, gain = nn.Linear(1536, 512), torch.randn(40, 1536), torch.ones(1536)
    gain[:3] *= outlier
    linear.weight.data[:2] *= 10
    up, norm = W8A8Linear(linear), (x, None, None, gain, 0.1 * torch.randn(1536), 1e-6)
    exact = F.gelu(linear(*reference.add_norm(*norm, False)[1]), approximate="tanh")[:, 2:]
    bounds = torch.stack((up.widened().norm(dim=1).max(), up.bias.abs().max()))
    bounded = reference.gelu_linear(reference.add_norm(*norm, True, True)[1], up.stored, up.scale, up.bias, bounds)
    usual = reference.activate(up.product(reference.add_norm(*norm, True)[1]), gelu=True, quantise=True)
    errors = [relative_error((values.float() * scale[:, None])[:, 2:], exact) for values, scale in (bounded, usual)]
    assert errors[0] < 1.15 * errors[1]


def test_attention_merged_from_shares_equals_attention_over_all_the_keys():
    q, keys, values = torch.randn(3, 5, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 8)
    scores = q[:, None] @ keys.mT / 8**0.5
    (merged,) = reference.merge_heads(scores.softmax(-1) @ values, scores.logsumexp(-1), False)
    whole = F.scaled_dot_product_attention(q, keys.flatten(1, 2), values.flatten(1, 2))
    assert relative_error(merged, whole.transpose(0, 1).flatten(1)) < 1e-5


def test_an_outlying_token_costs_the_other_rows_of_an_fp8_linear_nothing(device):
    linear, x = randomised(nn.Linear(256, 128)).to(device, torch.bfloat16), torch.randn(64, 256).to(device).bfloat16()
    x[0] *= 1e6
    found, expected = W8A8Linear(linear)(x), linear(x)
    assert 0.005 < relative_error(found[1:], expected[1:]) < 0.05
    assert relative_error(found[0], expected[0]) < 0.06
