import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import optim
from optim import DecoderConfig, Options, Tally, Unavailable, Variants, hardware
from optim.kernels import reference
from optim.quantise import FP8Linear
from tests.helpers import ROOT, random_decoder, relative_error

CONFIG = DecoderConfig(3, 48, 80, 6, 2, 16, attention_bias=True, mlp_bias=True)


def decode(variant, original):
    rows = torch.randn(9, CONFIG.width, generator=torch.Generator().manual_seed(1)).to(original.norm.weight)
    cache = original.new_cache(32)
    original.prefill(rows[:4], cache)
    return torch.cat([variant.step(row.clone(), cache) for row in rows[4:].split(1)])


def test_transforms_share_weights_and_leave_the_original_alone():
    model = random_decoder(CONFIG)
    before, modules, output = copy.deepcopy(model.state_dict()), list(model.modules()), decode(model, model)
    optim.aoti(optim.fuse(optim.fp8(model)))
    assert optim.fuse(model).layers[1].qkv.weight is model.layers[1].qkv.weight
    assert list(model.modules()) == modules
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(decode(model, model), output)


def test_fusion_equals_the_original_and_fp8_stays_near_it(device):
    model = random_decoder(CONFIG, device)
    plain, quantised = decode(model, model), decode(optim.fp8(model), model)
    assert relative_error(decode(optim.fuse(model), model), plain) < 1e-4
    assert relative_error(decode(optim.fuse(optim.fp8(model)), model), quantised) < 1e-4
    assert 1e-3 < relative_error(quantised, plain) < 0.1


def test_a_fused_decoder_can_take_its_own_prompt():
    model, rows = random_decoder(CONFIG), torch.randn(5, CONFIG.width)
    assert relative_error(*(form.prefill(rows, model.new_cache(8)) for form in (optim.fuse(model), model))) < 1e-5


def test_the_cpu_reads_every_fp8_value_as_torch_does():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = values.view(torch.uint8)[values.float().isfinite()].view(torch.float8_e4m3fn)
    assert torch.equal(reference.matvec(torch.ones(1, 1), finite[:, None], torch.ones(254))[0], finite.float())


def test_fp8_converts_the_blocks_and_spares_the_head():
    model = nn.ModuleDict({"body": random_decoder(CONFIG), "head": nn.Linear(48, 10)})
    converted = optim.fp8(model)
    assert sum(isinstance(module, FP8Linear) for module in converted.modules()) == 4 * CONFIG.layers
    assert type(converted["head"]) is nn.Linear


@pytest.mark.parametrize("transform", [optim.fp8, optim.fuse, optim.aoti])
def test_a_transform_that_matches_nothing_is_an_error(transform):
    with pytest.raises(ValueError, match="LayerNorm"):
        transform(nn.LayerNorm(4))


def test_fusion_refuses_a_layer_that_it_does_not_reproduce():
    model = random_decoder(CONFIG)
    model.layers[0].mlp_norm.forward = lambda x: 2 * x
    with pytest.raises(Unavailable, match="differs from the original"):
        optim.fuse(model)


def test_variants_are_built_once_and_all_off_is_the_original():
    model = random_decoder(CONFIG)
    variants = Variants(model)
    assert variants[Options(steady_graph=True)] is model
    assert variants[Options(fp8=True)] is variants[Options(fp8=True, predictor_graph=True)]
    assert len({variants[options] for options in Options.combinations()}) == 8


def test_a_missing_feature_is_skipped_with_its_reason_on_every_request(monkeypatch):
    monkeypatch.setattr(hardware, "capability", lambda device: (8, 0))
    reason = hardware.fp8_obstacle(torch.device("cuda"))
    monkeypatch.setattr(hardware, "fp8_obstacle", lambda device: reason)
    model = random_decoder(CONFIG)
    variants = Variants(model)
    for _ in range(2):
        with Tally().active() as tally:
            decode(variants[Options(fp8=True, fusion=True)], model)
        assert tally.skipped == {"fp8": "FP8 needs compute capability 8.9, and this GPU has 8.0"}
        assert dict(tally.counts) == {"fusion": 5 * CONFIG.layers}


def test_optim_imports_without_triton_and_brings_in_no_framework():
    code = (
        "import sys; sys.modules['triton'] = None; import optim;"
        "assert not {'gradio', 'transformers', 'spaces', 'zerostream'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
