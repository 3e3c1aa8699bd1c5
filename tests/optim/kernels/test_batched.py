"""Each batched kernel against its torch reference: on a GPU, and on a CPU through Triton's interpreter."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch import nn

from optim import DecoderConfig, Sampling, kernels
from optim.batching.buckets import BUCKETS
from optim.batching.decoder import BatchedDecoder
from optim.batching.plan import Plan, Shape
from optim.batching.tables import PageTables
from optim.kernels.batched import DRAW, ScaledRows, reference
from optim.layers.sampling import INVALID
from optim.quantisation.weight_only import FP8Linear, Int8Linear, fp8, int8
from tests.helpers import random_decoder, randomised, relative_error
from tests.optim.kernels.harness import INTERPRETED, PLACES, interpreted
from zerostream.workloads.speech.codec.batched import BatchedCodec, pack
from zerostream.workloads.speech.codec.model import Codec, CodecState
from zerostream.workloads.speech.config import CodecConfig

pytest.importorskip("triton")
from optim.kernels.batched import gpu

PLACES = PLACES[1:] if INTERPRETED else PLACES
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=PLACES, ids=str)
def like(request):
    device, dtype = request.param
    return torch.empty(0, device=device, dtype=dtype)


@pytest.fixture
def kernels_everywhere(monkeypatch):
    monkeypatch.setattr(kernels, "for_tensor", lambda x, family: gpu)


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="this is that process")
def test_the_kernels_pass_in_the_interpreter():
    assert " passed" in interpreted(__file__)


@pytest.mark.parametrize("quantised", [None, FP8Linear, Int8Linear])
@pytest.mark.parametrize(
    ("outputs", "inputs", "how"), [(100, 72, {}), (96, 192, {"gated": True}), (64, 512, {"parts": True})]
)
def test_matmul(like, quantised, outputs, inputs, how):
    linear, x = randomised(nn.Linear(inputs, outputs)).to(like.dtype), torch.randn(19, inputs).to(like.dtype)
    operands = quantised(linear).operands() if quantised else (linear.weight, None, linear.bias)
    found = gpu.matmul(x.to(like), *(None if part is None else part.to(like.device) for part in operands), **how).cpu()
    expected = reference.matmul(x, *operands, **how)
    if "parts" in how:
        assert found.shape[1] > 1
        found, expected = found.sum(1), expected.sum(1)
    assert relative_error(found, expected) < TOLERANCE[like.dtype]


@pytest.mark.parametrize(("fused", "qk_norm"), [(True, True), (False, False)])
def test_packed_prompts_and_steps_equal_the_plain_decoder(like, kernels_everywhere, fused, qk_norm):
    config = DecoderConfig(2, 48, 80, 3, 1, 24, qk_norm=qk_norm, attention_bias=True, mlp_bias=True)
    plain = random_decoder(config, like.device, like.dtype)
    decoder, lengths = BatchedDecoder(plain, 128, fused=fused), (66, 3)
    rows, caches = (
        [torch.randn(n, 48).to(like) for n in lengths],
        [decoder.new_cache(n).fill_(torch.nan) for n in lengths],
    )

    def feed(spans, packed):
        where = [(caches[stream].data_ptr(), at) for stream, span in enumerate(spans) for at in span] + [(0, -1)]
        x = torch.cat([rows[stream][span] for stream, span in enumerate(spans)] + [rows[0][:1] * torch.nan])
        return decoder(
            x, *(torch.tensor(column, device=like.device) for column in zip(*where, strict=True)), packed=packed
        )

    feed([range(n - 1) for n in lengths], True)
    expected = torch.cat([plain.prefill(x, plain.new_cache(128)) for x in rows])
    assert relative_error(feed([[n - 1] for n in lengths], False)[:2], expected) < TOLERANCE[like.dtype]


def test_fp8_activations(like):
    linear, x = FP8Linear(randomised(nn.Linear(512, 64))), torch.randn(19, 512) * torch.logspace(-3, 3, 19)[:, None]
    x, weight = x.to(like.dtype), torch.rand(512).to(like.dtype)
    normed = gpu.add_norm(None, x.to(like), weight.to(like), 1e-6, quantised=True)[0]
    for rows, exact in ((gpu.quantise(x.to(like)), x), (normed, reference.add_norm(None, x, weight, 1e-6)[0])):
        on_host = ScaledRows(rows.values.cpu(), rows.scale.cpu(), rows.dtype)
        # E4M3 has three bits after the point, and the interpreter's cast is worse.
        assert max(map(relative_error, on_host.values.float() * on_host.scale[:, None], exact)) < (
            0.2 if INTERPRETED else 2**-4
        )
        found = gpu.matmul(rows, *(part.to(like.device) for part in linear.operands()), parts=True).sum(1).cpu()
        assert max(map(relative_error, found, reference.matmul(on_host, *linear.operands(), parts=True)[:, 0])) < 5e-3


def feed_pages(decoder, tables, rows, steps, pieces, size=None):
    """One step: the next row of each slot in `steps`, and so many rows for each of `pieces`."""
    plan = Plan(tables.addresses[steps], tables.positions[steps], np.zeros((2, len(steps)), np.int64))
    inputs = []
    for slot, count in [*((slot, 1) for slot in steps), *pieces.items()]:
        tables.reserve(slot, count)
        start = int(tables.positions[slot])
        if slot in pieces:
            plan.add(tables.addresses[slot], start, np.zeros((2, count), np.int64))
        inputs.append(rows[slot][start : start + count])
        tables.positions[slot] += count
    tables.send()
    shape = Shape.of(size or plan.rows + 48, bool(pieces))
    x = torch.cat([*inputs, rows[0][:1].expand(shape.rows - plan.rows, -1) * torch.nan])
    return decoder.paged(x, *shape.split(plan.upload(shape, np.zeros((1, 0), DRAW), x.device)[0])[1:])[: plan.rows]


@pytest.mark.parametrize(("fused", "qk_norm", "heads"), [(True, True, (4, 2)), (False, False, (3, 1))])
def test_tiles_and_spans_of_pages_equal_the_plain_decoder(like, kernels_everywhere, monkeypatch, fused, qk_norm, heads):
    config = DecoderConfig(2, 48, 80, *heads, 24, qk_norm=qk_norm, attention_bias=True, mlp_bias=True)
    plain = random_decoder(config, like.device, like.dtype)
    decoder, lengths = BatchedDecoder(plain, 512, fused=fused), (259 if fused else 66, 3)
    monkeypatch.setattr(decoder, "new_cache", lambda size, new=decoder.new_cache: new(size).fill_(torch.nan))
    rows, tables = [torch.randn(n, 48).to(like) for n in lengths], PageTables(decoder, 2)

    def expected(slot, length):
        return plain.prefill(rows[slot][:length], plain.new_cache(512))[0]

    feed_pages(decoder, tables, rows, [], {0: 37, 1: 1})
    mixed = feed_pages(decoder, tables, rows, [1], {0: lengths[0] - 39})
    found = [
        mixed[0],
        mixed[-1],
        *feed_pages(decoder, tables, rows, [0, 1], {}),
        *feed_pages(decoder, tables, rows, [0], {}),
    ]
    for row, where in zip(found, [(1, 2), (0, -2), (0, -1), (1, 3), (0, None)], strict=True):
        assert relative_error(row, expected(*where)) < TOLERANCE[like.dtype], where


@pytest.mark.parametrize("size", [300, 9000])
@pytest.mark.parametrize("draw", [0, 3])
def test_each_row_is_sampled_by_its_own_settings(like, size, draw):
    settings = [
        Sampling(0.9, 50, 1, 1.5),
        Sampling(0),
        Sampling(1.3, 0, 0.8),
        Sampling(1, 5, 0.5, 3),
        *[Sampling()] * 2,
    ]
    logits, seen, bias = 2 * torch.randn(6, size), torch.rand(6, -(-size // 16) * 16) < 0.5, torch.randn(size)
    logits[4, 7] = torch.nan
    times = torch.randint(4, seen[:2].shape, dtype=torch.int32)
    masks = torch.randint(-(2**31), 2**31, (size,), dtype=torch.int32)
    results = []
    for run, device in ((gpu, like.device), (reference, "cpu")):
        marks, added, forced = seen.to(device, copy=True), bias.to(device), torch.arange(10, 14, device=device)
        draws = np.zeros(6, DRAW)
        draws["settings"], draws["step"] = [astuple(each) for each in settings], [0, 1, 4000, 3, 4, 5]
        draws["key"] = np.random.default_rng(0).integers(-(2**63), 2**63, 6)
        draws["seen"][:5], draws["bias"][2:] = [row.data_ptr() for row in marks[:5]], added.data_ptr()
        draws["forced"][5] = forced.data_ptr()
        counts, allowed = times.to(device, copy=True), masks.to(device)
        draws["counts"][:2], draws["allowed"][1:3] = [row.data_ptr() for row in counts], allowed.data_ptr()
        draws["presence_penalty"], draws["frequency_penalty"], draws["min_p"][::2] = 1.5, 0.7, 0.4
        fields = torch.from_numpy(draws.view(np.int64).reshape(6, -1)).to(device)
        results.append(
            (run.sample(logits.to(like.dtype).to(device), fields, draw).tolist(), torch.cat((marks, counts)).cpu())
        )
    (found, found_marks), (expected, expected_marks) = results
    assert found == expected
    assert found[4:] == [INVALID, 10 + draw]
    assert torch.equal(found_marks, expected_marks)


@pytest.mark.parametrize("fused", [True, False])
def test_chunks_of_several_streams_equal_the_plain_codec(like, kernels_everywhere, fused):
    config = CodecConfig(8, 16, 32, 32, 48, 1, 2, 16, window=4, latent_strides=(2,), wave_width=32, wave_strides=(3,))
    codec = Codec(config)
    codec.load_state_dict({name: 0.5 * value for name, value in randomised(codec).state_dict().items()})
    codec.usage.data.abs_().add_(1)
    codes = torch.randint(8, (2, 6, 16))
    expected = [codec.decode(stream, CodecState(codec)) for stream in codes]
    codec.to(like.device).load_state_dict(codec.state_dict())
    batched = BatchedCodec(codec, torch.float32 if like.dtype == torch.float32 else torch.float16)
    states, found = [batched.new_state() for _ in codes], [[], []]
    for spans in ([(0, 1), (0, 5)], [(1, 6), (5, 6)]):
        pieces = [(codes[n, start:stop].numpy(), start, states[n]) for n, (start, stop) in enumerate(spans)]
        samples = batched.decode(torch.from_numpy(pack(pieces, 8)).to(like.device), fused).cpu()
        for n, part in enumerate(samples[:6].split([stop - start for start, stop in spans])):
            found[n].append(part.flatten())
    for parts, whole in zip(found, expected, strict=True):
        assert relative_error(torch.cat(parts) - whole.mean(), whole - whole.mean()) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bfloat16", "fp8", "int8", "fp8_activations"])
@pytest.mark.parametrize(("width", "heads"), [(1024, 16), (2048, 16), (4096, 32)])
def test_a_full_size_row_has_the_same_bits_in_every_bucket(format, width, heads):
    plain = random_decoder(DecoderConfig(1, width, 3 * width, heads, 8, 128), "cuda", torch.bfloat16)
    weights = plain if format == "bfloat16" else int8(plain) if format == "int8" else fp8(plain)
    decoder = BatchedDecoder(weights, 4096, fused=True, fp8_activations=format == "fp8_activations")
    x, tables, results = torch.randn(3000, width).to(decoder.cos), PageTables(decoder, 40), []
    for count in (1000, 1000, 990):
        feed_pages(decoder, tables, [x], [], {0: count}, 1024)
    for slot in range(1, 40):  # the others have the same past, and take some of the programs that share out spans
        for page in tables.pages[0][:46]:
            tables._append(slot, page)
    for size in BUCKETS:
        steps = [0, *range(2, 2 + min(size // 16 - 1, 38))]
        tables.positions[:], tables.positions[0] = 46 * 64, 2990
        results.append(feed_pages(decoder, tables, [x] * 40, steps, {1: 9}, size)[[0, *range(-9, 0)]])
    assert all(torch.equal(result, results[0]) for result in results)
    expected = torch.cat([plain.prefill(x[:length], plain.new_cache(4096)) for length in (2991, 46 * 64 + 9)])
    assert relative_error(results[0][[0, -1]], expected) < (0.02 if format in ("bfloat16", "int8") else 0.06)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8_activations"])
@pytest.mark.parametrize("width", [1024, 2048])
def test_no_sum_changes_its_order_with_the_bucket(format, width):
    """A last bit of float32 moves one BF16 result in some 50,000, so it takes this many rows and layers to show."""
    weights = fp8(random_decoder(DecoderConfig(4, width, 3 * width, 16, 8, 128), "cuda", torch.bfloat16))
    decoder = BatchedDecoder(weights, 64, fused=True, fp8_activations=format == "fp8_activations")
    rows, results = list(torch.randn(65, 64, width).to(decoder.cos)), []
    for size in BUCKETS[3:]:
        tables, steps = PageTables(decoder, 65), list(range(64))
        feed_pages(decoder, tables, rows, steps, {}, 64)
        results.append(feed_pages(decoder, tables, rows, steps, {64: 64}, size))
    assert [torch.equal(result, results[0]) for result in results] == [True] * len(results)
