"""The batched kernels build for the H100 (sm_90) and for ZeroGPU's card (sm_120), at full size and every tile."""

import re
from itertools import product
from operator import mul

import pytest
import torch

from optim import DecoderConfig, kernels
from optim.batching.buckets import BUCKETS
from optim.batching.decoder import BatchedDecoder
from optim.batching.plan import Shape
from optim.quantisation.weight_only import fp8, int8
from tests.helpers import random_decoder
from zerostream.workloads.speech.codec.batched import BatchedCodec, pack
from zerostream.workloads.speech.codec.model import Codec
from zerostream.workloads.speech.config import CodecConfig

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from optim.kernels.batched import attention, codec, gpu, matmul, paged, sampler  # noqa: E402
from tests.optim.kernels.harness import type_of  # noqa: E402

MODULES = (attention, codec, matmul, paged, sampler)
SHARED_BYTES = {90: 227 * 1024, 120: 99 * 1024}


@pytest.mark.slow
@pytest.mark.early
@pytest.mark.parametrize("architecture", [pytest.param(90, marks=pytest.mark.exhaustive), 120])
def test_every_kernel_compiles_and_fits_in_the_shared_memory_of_every_card(architecture, monkeypatch):
    built = {}

    def launch(kernel, grid, *arguments, **constants):
        options = {
            key: constants.pop(key) for key in ("num_warps", "num_stages", "enable_fp_fusion") if key in constants
        }
        constants |= dict.fromkeys({"CHAINED", "PTX"} & set(kernel.arg_names), True)
        if "PREFETCH" in constants:
            constants["PREFETCH"] = len(arguments[0]) <= 16
        types = [type_of(value) for value in arguments]
        aligned = [
            index
            for index, (value, parameter) in enumerate(zip(arguments, kernel.params, strict=False))
            if not isinstance(value, int) or (value % 16 == 0 and not parameter.do_not_specialize)
        ]
        if (key := repr((kernel.fn.__name__, types, aligned, constants, options))) not in built:
            signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
            source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
            built[key] = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)

    for module in MODULES:
        monkeypatch.setattr(module, "launch", launch)
    monkeypatch.setattr(kernels, "for_tensor", lambda x, family: gpu)
    monkeypatch.setattr(matmul, "shared_bytes", lambda device: SHARED_BYTES[architecture])
    plain = random_decoder(DecoderConfig(1, 1024, 3072, 16, 8, 128), dtype=torch.bfloat16)
    for rows in BUCKETS:
        x, where = torch.zeros(rows, 1024, dtype=torch.bfloat16), torch.zeros(rows, dtype=torch.int64)
        BatchedDecoder(fp8(plain), 16, fused=True)(x, where, where, packed=False)
        shape = Shape.of(rows, True)
        reads = shape.split(torch.zeros(sum(map(mul, shape, (3, 6, 4))), dtype=torch.int64))[1:]
        BatchedDecoder(plain, 4096, fused=True).paged(x, *reads)
        BatchedDecoder(fp8(plain), 4096, fused=True, fp8_activations=True).paged(x, *reads)
    BatchedDecoder(plain, 4096, fused=True)(x, where, where)
    BatchedDecoder(int8(plain), 16, fused=False)(x[:768], where[:768], where[:768])
    for weight in (torch.empty(12288, 2048, dtype=torch.bfloat16), torch.empty(12288, 2048, dtype=torch.int8)):
        gpu.matmul(x.repeat(1, 2), weight, torch.ones(12288) if weight.dtype == torch.int8 else None, gated=True)
    for rows, parts in product((16, 64, 256), (False, True)):
        inputs, weight = torch.zeros(rows, 4096, dtype=torch.bfloat16), torch.empty(49152, 4096, device="meta")
        for each in (inputs, gpu.quantise(inputs)):
            gpu.matmul(each, weight.to(torch.float8_e4m3fn), torch.ones(49152), parts=parts)
    for size in (2048, 151_936):
        gpu.sample(torch.zeros(2, size, dtype=torch.bfloat16), torch.zeros(2, 12, dtype=torch.int64))
    decoder = Codec(CodecConfig(layers=1))
    decoder.load_state_dict(decoder.state_dict())
    BatchedCodec(decoder, torch.float16).decode(torch.from_numpy(pack([], 1)), True)

    every = {name for module in MODULES for name in vars(module) if name.startswith("chained_")}
    assert {compiled.name for compiled in built.values()} == every - {"chained_sample", "chained_sample_groups"}
    for key, compiled in built.items():
        before, _ = compiled.asm["ptx"].split("griddepcontrol.wait")
        assert "st.global" not in before, key
        assert "cp.async.c" not in before, key
        # No product may be left running on widened weights, in registers that the next round overwrites.
        if "'SCALED': True" in key and "['*fp8" not in key and "'JUST_WIDENED': False" in key:
            assert set(re.findall(r"wgmma.wait_group\S* (\d)", compiled.asm["ptx"])) <= {"0"}, key
        assert compiled.metadata.shared <= SHARED_BYTES[architecture], key
