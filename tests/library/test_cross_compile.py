"""The kernels build for the H100 (sm_90) and for ZeroGPU's card (sm_120), which Triton can do without either."""

import pytest
import torch

from optim import DecoderConfig, Sampling, kernels
from optim.fused_decoder import FusedDecoder, FusedSampler
from optim.quantise import fp8
from tests.helpers import CPU, random_decoder

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from optim.kernels import attention, gpu, matvec, sampler  # noqa: E402

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", torch.float8_e4m3fn: "*fp8e4nv"}


def build(kernel, tensors, constants, architecture):
    options = {"num_warps": constants.pop("num_warps", 4)}
    signature = dict(zip(kernel.arg_names, (POINTERS[tensor.dtype] for tensor in tensors), strict=False))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(tensors))}
    source = ASTSource(kernel, {**signature, **dict.fromkeys(constants, "constexpr")}, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


@pytest.mark.parametrize("architecture", [90, 120])
def test_a_full_size_step_compiles_with_its_weights_loaded_before_the_wait(architecture, monkeypatch):
    built = []

    def launch(kernel, grid, *tensors, **constants):
        built.append((kernel.fn.__name__, build(kernel, tensors, {**constants, "CHAINED": True}, architecture)))

    for module in (attention, matvec, sampler):
        monkeypatch.setattr(module, "launch", launch)
    monkeypatch.setattr(kernels, "for_tensor", lambda x: gpu)
    decoder = fp8(random_decoder(DecoderConfig(1, 1024, 3072, 16, 8, 128), dtype=torch.bfloat16))
    FusedDecoder(decoder).step(torch.zeros(1, 1024, dtype=torch.bfloat16), decoder.new_cache(4096))
    FusedSampler(2048)(torch.zeros(1, 2048), torch.ones(2048), Sampling().tensor(CPU))

    gpu.lookup(torch.zeros(2048, 1024, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int64))

    every = {name for module in (attention, matvec, sampler) for name in vars(module) if name.startswith("chained_")}
    assert {name for name, _ in built} == every
    for name, compiled in built:
        before, after = compiled.asm["ptx"].split("griddepcontrol.wait")
        assert compiled.asm["cubin"]
        assert "st.global" not in before
        assert "ld.global" in after
        if name == "chained_matvec":
            assert before.count("ld.global") > after.count("ld.global")
