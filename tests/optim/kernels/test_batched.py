"""Each batched kernel against its torch reference: on a GPU, and on a CPU through Triton's interpreter."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch import nn

from optim import DecoderConfig, Sampling, kernels
from optim.batching.decoder import BatchedDecoder
from optim.kernels.batched import DRAW, reference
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
    results = []
    for run, device in ((gpu, like.device), (reference, "cpu")):
        marks, added, forced = seen.to(device, copy=True), bias.to(device), torch.arange(10, 14, device=device)
        draws = np.zeros(6, DRAW)
        draws["settings"], draws["step"] = [astuple(each) for each in settings], [0, 1, 4000, 3, 4, 5]
        draws["key"] = np.random.default_rng(0).integers(-(2**63), 2**63, 6)
        draws["seen"][:5], draws["bias"][2:] = [row.data_ptr() for row in marks[:5]], added.data_ptr()
        draws["forced"][5] = forced.data_ptr()
        fields = torch.from_numpy(draws.view(np.int64).reshape(6, -1)).to(device)
        results.append((run.sample(logits.to(like.dtype).to(device), fields, draw).tolist(), marks.cpu()))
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
@pytest.mark.parametrize("quantised", [None, fp8, int8])
@pytest.mark.parametrize("width", [1024, 2048])
def test_a_full_size_row_has_the_same_bits_under_every_tile(quantised, width):
    plain = random_decoder(DecoderConfig(1, width, 3 * width, 16, 8, 128), "cuda", torch.bfloat16)
    decoder = BatchedDecoder(quantised(plain) if quantised else plain, 64, fused=True)
    x, cache, results = torch.randn(1024, width).to(decoder.cos), decoder.new_cache(64), []
    for rows in (16, 32, 64, 128, 192, 256, 384, 512, 768):
        positions = torch.arange(rows, device="cuda") - (rows - 16)
        caches = torch.full_like(positions, cache.data_ptr())
        results.append(decoder(torch.cat((x[16:rows], x[:16])), caches, positions.clamp_min(-1))[-16:])
    assert all(torch.equal(result, results[0]) for result in results)
