"""Each Triton kernel against its torch reference: on a GPU, and on a CPU through Triton's interpreter."""

import pytest
import torch
from torch import nn

from optim import Sampling
from optim.kernels.codec import reference as causal_reference
from optim.kernels.decode import reference
from optim.layers import rope
from optim.layers.sampling import FORCING, INVALID, draw_noise, forcing_noise
from optim.quantisation.weight_only import FP8Linear, Int8Linear
from tests.helpers import relative_error
from tests.optim.kernels.harness import INTERPRETED, PLACES, TOLERANCE, interpreted

pytest.importorskip("triton")
from optim.kernels.codec import gpu as causal
from optim.kernels.decode import gpu


@pytest.fixture(params=PLACES, ids=str)
def like(request):
    device, dtype = request.param
    return torch.empty(0, device=device, dtype=dtype)


def on_cpu(value):
    if isinstance(value, tuple):
        return tuple(map(on_cpu, value))
    return value.cpu().clone() if isinstance(value, torch.Tensor) else value


@pytest.mark.skipif(INTERPRETED, reason="this is that process")
@pytest.mark.slow
def test_the_kernels_pass_in_the_interpreter():
    printed = interpreted(__file__)
    assert (" passed" in printed, "skipped" in printed) == (True, False)


@pytest.mark.parametrize("narrow", [None, FP8Linear, Int8Linear])
@pytest.mark.parametrize(
    ("shape", "rows", "features"),
    [
        ((24, 72), 1, "norm"),
        ((12, 64), 1, "norm gated bias"),
        ((7, 200), 1, "residual bias"),
        ((16, 48), 2, ""),
        ((8, 2600), 1, "norm residual"),
    ],
)
def test_matvec(like, narrow, shape, rows, features):
    linear = nn.Linear(shape[1], shape[0], bias="bias" in features).to(like)
    operands = narrow(linear).operands() if narrow else (linear.weight, None, linear.bias)
    x = torch.randn(rows, shape[1]).to(like) * 3
    extras = {
        "norm": torch.randn(shape[1]).to(like) if "norm" in features else None,
        "residual": torch.randn(rows, shape[0]).to(like) if "residual" in features else None,
        "gated": "gated" in features,
        "eps": 0.5,
        "columns": torch.rand(shape[1], device=like.device) + 0.5 if narrow and "bias" in features else None,
    }
    expected = reference.matvec(*on_cpu((x, *operands)), **{name: on_cpu(value) for name, value in extras.items()})
    assert relative_error(gpu.matvec(x, *operands, **extras).cpu(), expected) < TOLERANCE[like.dtype]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "capacity", "normed", "positions"),
    [(4, 2, 16, 16, True, (0, 1, 15)), (3, 1, 24, 2100, False, (0, 31, 32, 33, 1024, 1025, 2099))],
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


@pytest.mark.parametrize("normed", [False, True])
def test_rotary_prefill(like, normed):
    angles = (each.to(like) for each in rope.angles(torch.arange(8), rope.frequencies(24, 100), torch.float32))
    caches, norms = torch.randn(2, 2, 8, 24).to(like), tuple(torch.randn(2, 24).to(like)) if normed else None
    given = (torch.randn(5, (6 + 2 * 2) * 24).to(like), *caches, *angles, norms, 0.1)
    twin = on_cpu(given)
    assert relative_error(gpu.rotary_prefill(*given).cpu(), reference.rotary_prefill(*twin)) < TOLERANCE[like.dtype]
    assert relative_error(caches.cpu(), torch.stack(twin[1:3])) < TOLERANCE[like.dtype]


def test_lookup(like):
    table = torch.randn(9, 72).to(like)
    for token in torch.tensor([0, 4, 8, INVALID], device=like.device).split(1):
        assert torch.equal(gpu.lookup(table, token.clone()), table[token])


def test_sum_rows(like):
    first, rest = torch.randn(9, 72).to(like), torch.randn(4 * 5, 72).to(like)
    for tokens in torch.tensor([[8, 0, 4, 2, 4], [INVALID] * 5], device=like.device):
        expected = first[tokens[0]].float() + sum(
            rest[5 * index + code].float() for index, code in enumerate(tokens[1:])
        )
        for run in (gpu, reference):
            assert relative_error(run.sum_rows(first, rest, tokens)[0], expected) < TOLERANCE[like.dtype]


def test_restrain(like):
    bias = torch.where(torch.rand(1500) < 0.1, -torch.inf, torch.randn(1500))
    given = (torch.randn(1, 1500).to(like.dtype), torch.rand(1500) < 0.5, bias, Sampling(1, 0, 1, 1.3).tensor("cpu"))
    torch.testing.assert_close(
        gpu.apply_penalties(*(each.to(like.device) for each in given)).cpu(), reference.apply_penalties(*given)
    )


def test_final_norm(like):
    given = (torch.randn(1, 72).to(like), torch.randn(72).to(like), 0.5, torch.tensor([6], device=like.device))
    expected = reference.final_norm(*on_cpu(given))
    assert relative_error(gpu.final_norm(*given).cpu(), expected) < TOLERANCE[like.dtype]
    assert given[-1].item() == 7


VOCABULARIES = [300, 9000 if INTERPRETED else 151_936]


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    "settings", [(0.9, 50), (1.5, 0, 0.6), (2, 5, 0.8), (3, 100, 0.5), (0,), (1, 999_999), (1, 0, 1e-60), (1, 1)]
)
def test_sample(like, vocabulary, settings):
    generator, settings = torch.Generator().manual_seed(0), Sampling(*settings).tensor(like.device)
    for trial in range(4 if INTERPRETED else 40 if vocabulary < 1000 else 8):
        logits = (torch.randn(1, vocabulary) * 2).to(like)
        logits[:, 200:250] = -torch.inf
        if trial % 2:  # the likely tokens lie together, and many are tied
            logits[:, 70:190] = (logits[:, 70:190] + 6).round()
        given = (logits, draw_noise((vocabulary,), generator).to(like.device), settings)
        assert gpu.sample(*given).item() == reference.sample(*on_cpu(given)).item()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_sample_can_be_forced_and_reports_bad_logits(like, vocabulary):
    logits, settings = (torch.randn(1, vocabulary) * 50).to(like), FORCING.tensor(like.device)
    noise = forcing_noise(logits.argmin(), vocabulary)
    assert gpu.sample(logits, noise, settings) == logits.argmin()
    for settings in (FORCING.tensor(like.device), Sampling(1, 5, 0.5).tensor(like.device)):
        for bad in (torch.nan, torch.inf):
            logits[0, 5] = bad
            assert gpu.sample(logits, noise, settings).item() == INVALID
        assert gpu.sample(torch.full_like(logits, -torch.inf), noise, settings).item() == INVALID


@pytest.mark.parametrize(
    ("length", "shape", "reach", "features"),
    [
        (3, (20, 7, 24), 54, "snake"),
        (700, (160, 2, 80), 1, "snake residual"),
        (11_000, (96, 3, 48), 6, "snake"),
        (40, (1, 7, 4), 6, ""),
        (18, (48, 1, 200), 0, "swiglu norm"),
        (1, (32, 1, 16), 0, "gelu residual"),
    ],
)
def test_convolve(like, length, shape, reach, features):
    def draw(*size):
        return torch.randn(size, device=like.device)

    outputs, taps, inputs = shape
    given = (draw(length, inputs) * 2, draw(reach, inputs), draw(*shape) / (taps * inputs) ** 0.5, draw(outputs))
    extras = {
        "eps": 0.5 if "norm" in features else None,
        "residual": draw(length, outputs) if "residual" in features else None,
        "activation": features.partition(" ")[0] or None,
        "snake": draw(2, outputs) if "snake" in features else None,
    }
    expected = causal_reference.convolve(*on_cpu(given), **{name: on_cpu(value) for name, value in extras.items()})
    for found, wanted in zip(causal.convolve(*given, **extras), expected, strict=True):
        assert relative_error(found.cpu(), wanted) < (4e-4 if INTERPRETED else 3e-3)  # TF32


@pytest.mark.parametrize("frame", [0, 3, 500])
def test_attend_window(like, frame):
    angles = rope.angles(torch.arange(-8, 1), rope.frequencies(12, 100), torch.float32)
    given = (torch.randn(11, 3 * 2 * 12), torch.randn(8, 3 * 2 * 12), torch.tensor([frame]), *angles)
    found = causal.attend_window(*(each.to(like.device) for each in given))
    assert relative_error(found.cpu(), causal_reference.attend_window(*given)) < 4e-4
