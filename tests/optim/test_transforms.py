import copy
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import optim
from optim import DecoderConfig, Options, Tally, Unavailable, Variants, hardware
from optim.kernels.decode import reference
from optim.quantisation.weight_only import FP8Linear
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


def test_fp8_follows_its_predicate_and_reports_what_it_converted():
    model = random_decoder(CONFIG, dtype=torch.bfloat16)
    converted = optim.fp8(model, lambda name, linear: linear.in_features == 80 and ".0." not in name)
    report = optim.fp8_report(converted)
    assert (report.converted, len(report.kept)) == (("layers.1.down", "layers.2.down"), 10)
    assert (report.bytes_before, report.bytes_after) == (2 * 48 * 80 * 2, 2 * 48 * (80 + 4))
    assert (converted.layers[1].down.in_features, converted.layers[1].down.out_features) == (80, 48)
    with pytest.raises(ValueError, match=r"of its 12, such as 'layers\.0\.qkv', none was accepted by `where`"):
        optim.fp8(model, lambda name, linear: False)


def test_fp8_keeps_no_hold_on_the_weights_that_it_replaces():
    model = random_decoder(CONFIG)
    replaced, shared = weakref.ref(model.layers[0].qkv.weight), weakref.ref(model.norm.weight)
    model = optim.fp8(model)
    assert replaced() is None
    assert shared() is model.norm.weight


@pytest.mark.parametrize("target", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_can_build_its_clone_on_another_device(target):
    model = nn.ModuleDict({"body": random_decoder(CONFIG), "table": nn.Embedding(9, 48), "head": nn.Linear(48, 9)})
    model["head"].weight = model["table"].weight
    converted = optim.fp8(model, device=target)
    assert {tensor.device.type for tensor in converted.state_dict().values()} == {target}
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}
    assert converted["head"].weight is converted["table"].weight
    assert converted["body"].layers[0].qkv.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("shape", [(), (0,), (2, 4), (3, 50)])
def test_an_fp8_linear_is_its_rounded_weights_for_any_number_of_rows(device, shape):
    layer, x = FP8Linear(nn.Linear(40, 24, device=device)), torch.randn(*shape, 40, device=device)
    expected = x.double() @ (layer.weight.float() * layer.scale[:, None]).double().T + layer.bias
    with Tally().active() as tally:
        torch.testing.assert_close(layer(x), expected.float())
    assert tally.counts == {"fp8": 1}
    with pytest.raises(ValueError, match="takes 40 features"):
        layer(torch.randn(2, 20, device=device))


@pytest.mark.parametrize("bind", [lambda model: model.forward, lambda model: partial(nn.Sequential.forward, model)])
def test_a_forward_set_on_the_instance_runs_the_clone(bind):
    model = nn.Sequential(nn.Linear(4, 4))
    model.forward = bind(model)
    with Tally().active() as tally:
        optim.fp8(model, lambda name, linear: True)(torch.randn(4))
        model(torch.randn(4))
    assert tally.counts == {"fp8": 1}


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
