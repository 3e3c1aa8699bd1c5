"""The kernels build for the H100 (sm_90) and for ZeroGPU's card (sm_120), which Triton can do without either."""

import pytest
import torch

from optim import DecoderConfig, Sampling, kernels
from optim.fusion.decoder import FusedDecoder, FusedSampler
from optim.quantisation.weight_only import fp8
from tests.helpers import CPU, random_decoder
from tests.optim.kernels.harness import build

pytest.importorskip("triton")
from optim.kernels.codec import gpu as causal
from optim.kernels.decode import attention, gpu, lookup, matvec, sampler

MODULES = (attention, lookup, matvec, sampler)


@pytest.mark.parametrize("architecture", [90, 120])
def test_a_full_size_step_compiles_with_its_weights_loaded_before_the_wait(architecture, monkeypatch):
    built = []

    def launch(kernel, grid, *tensors, **constants):
        built.append((kernel.fn.__name__, build(kernel, tensors, {**constants, "CHAINED": True}, architecture)))

    for module in MODULES:
        monkeypatch.setattr(module, "launch", launch)
    monkeypatch.setattr(kernels, "for_tensor", lambda x: gpu)
    decoder = fp8(random_decoder(DecoderConfig(1, 1024, 3072, 16, 8, 128), dtype=torch.bfloat16))
    FusedDecoder(decoder).step(torch.zeros(1, 1024, dtype=torch.bfloat16), decoder.new_cache(4096))
    for size in (2048, 151_936):
        FusedSampler(size)(torch.zeros(1, size), torch.ones(size), Sampling().tensor(CPU))
    table, cache = torch.zeros(30, 4096, dtype=torch.bfloat16), decoder.new_cache(64)
    gpu.apply_penalties(table[:1], torch.zeros(4096, dtype=torch.bool), torch.zeros(4096), Sampling().tensor(CPU))
    gpu.rotary_prefill(table, cache.keys[0], cache.values[0], cache.cos, cache.sin, (table, table))
    gpu.lookup(table, torch.zeros(1, dtype=torch.int64))
    gpu.sum_rows(table, table, torch.zeros(16, dtype=torch.int64))

    every = {name for module in MODULES for name in vars(module) if name.startswith("chained_")}
    assert {name for name, _ in built} == every
    for name, compiled in built:
        before, after = compiled.asm["ptx"].split("griddepcontrol.wait")
        assert compiled.asm["cubin"]
        assert "st.global" not in before
        assert "ld.global" in after
        if name == "chained_matvec":
            assert before.count("ld.global") > after.count("ld.global")


@pytest.mark.parametrize("architecture", [90, 120])
def test_the_codecs_kernels_compile_and_fit_in_the_shared_memory_of_every_card(architecture, monkeypatch):
    built = []

    def launch(kernel, grid, *tensors, **constants):
        built.append(build(kernel, tensors, {**constants, "CHAINED": True}, architecture))

    monkeypatch.setattr(causal, "launch", launch)
    weight, past = torch.zeros(96, 1, 96), torch.zeros(0, 96)
    for length in (1, 64, 30_720):
        causal.convolve(torch.zeros(length, 96), past, weight, weight)
    causal.convolve(torch.zeros(4, 96), past, weight, weight, eps=1e-5, activation="swiglu")
    causal.attend_window(torch.zeros(4, 3072), past, torch.zeros(1, dtype=torch.int64), *torch.zeros(2, 72, 64))

    assert {compiled.name for compiled in built} == {name for name in vars(causal) if name.startswith("chained_")}
    for compiled in built:
        before, _ = compiled.asm["ptx"].split("griddepcontrol.wait")
        assert "st.global" not in before
        assert "cp.async" not in before
        assert 0 < compiled.metadata.shared <= 99 * 1024


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_int8_weights_are_widened_without_the_slow_conversion(architecture, monkeypatch):
    built = []

    def launch(kernel, grid, *tensors, **constants):
        built.append(build(kernel, tensors, {**constants, "PACKED": True, "CHAINED": architecture > 80}, architecture))

    monkeypatch.setattr(matvec, "launch", launch)
    x, weight = torch.zeros(1, 2048, dtype=torch.bfloat16), torch.zeros(64, 2048, dtype=torch.int8)
    matvec.matvec(x, weight, torch.ones(64), gated=True, columns=torch.ones(2048))
    assert built[0].asm["cubin"]
    assert "cvt.rn.f32.s" not in built[0].asm["ptx"]
