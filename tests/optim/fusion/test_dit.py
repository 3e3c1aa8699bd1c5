"""Fused FLUX, Qwen-Image and Wan transformers against diffusers' own. The weights are random."""

import pytest
import torch

import optim
from optim import Store
from optim.fusion import dit, dit_blocks
from tests.helpers import relative_error
from tests.optim.accelerator.pipes import denoiser, diffusers
from tests.optim.accelerator.test_stock import tallied

pytestmark = pytest.mark.usefixtures("exact_convolutions")
BLOCKS = {"flux": 4, "qwen": 2, "wan": 2}
BOUNDS = {torch.float32: 1e-4, torch.bfloat16: 0.03}


def inputs(family, like, batch=2, rows=4, columns=6, words=5):
    def random(*shape):
        return torch.randn(batch, *shape).to(like)

    given = {"encoder_hidden_states": random(words, 32), "timestep": torch.rand(batch).to(like), "return_dict": False}
    if family == "wan":
        return given | {"hidden_states": random(4, 2, 2 * rows, 2 * columns)}
    given["hidden_states"] = random(rows * columns, 16)
    if family == "qwen":
        return given | {"img_shapes": [[(1, rows, columns)]] * batch}
    places = torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).to(like)
    return given | {"pooled_projections": random(32), "img_ids": places, "txt_ids": like.new_zeros(words, 3)}


def check(model, given, bound):
    found, tally = tallied(optim.fuse(model), **given)
    assert relative_error(found[0], model(**given)[0]) < bound
    return tally


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("family", BLOCKS)
def test_a_fused_transformer_matches_its_original(device, family, dtype):
    model = denoiser(family, head=64).to(device, dtype)
    for merged in (False, True):
        if merged:
            model.fuse_qkv_projections()
        tally = check(model, inputs(family, model.proj_out.weight), BOUNDS[dtype])
        assert (tally.counts, tally.skipped) == ({"fusion": BLOCKS[family]}, {})


def test_qwen_image_keeps_its_mask(device):
    model = denoiser("qwen").to(device)
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]], device=device)
    check(model, inputs("qwen", model.proj_out.weight) | {"encoder_hidden_states_mask": mask}, 1e-4)


def test_wan_takes_a_picture_and_a_timestep_for_each_token(device):
    model = denoiser("wan", image_dim=8, added_kv_proj_dim=32).to(device)
    given = inputs("wan", model.proj_out.weight, words=512)
    given |= {"encoder_hidden_states_image": torch.randn(2, 3, 8).to(device), "timestep": torch.rand(2, 48).to(device)}
    assert check(model, given, 1e-4).counts["fusion"] == 2


def test_too_few_positions_are_an_error_as_in_the_original(device):
    model = denoiser("flux").to(device)
    given = inputs("flux", model.proj_out.weight)
    with pytest.raises(ValueError, match="29 tokens, and 28 rotary positions"):
        optim.fuse(model)(**given | {"img_ids": given["img_ids"][1:]})


def test_an_argument_that_the_kernels_do_not_take_goes_to_the_original_with_a_reason():
    model = denoiser("flux")
    masked = {"joint_attention_kwargs": {"attention_mask": torch.rand(2, 1, 29, 29) > 0.3}}
    tally = check(model, inputs("flux", model.proj_out.weight) | masked, 1e-6)
    assert (tally.counts, tally.skipped) == ({}, {"fusion": "the fused blocks take no attention_mask"})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda block: block.attn.register_forward_hook(lambda *_: None), "hook or a forward of its own at attn"),
        (lambda block: setattr(block.attn, "processor", diffusers.models.attention_processor.AttnProcessor()), "Attn"),
        (lambda block: setattr(block.ff.net[0], "gelu", torch.relu), "differs from the original"),
        (lambda block: block.half(), "float16"),
    ],
)
def test_a_block_that_is_not_quite_stock_is_refused_by_name(change, words):
    model = denoiser("flux")
    change(model.transformer_blocks[1])
    with pytest.raises(optim.Unavailable, match=rf"transformer_blocks\.1 .*{words}"):
        optim.fuse(model)


@pytest.mark.parametrize("family", BLOCKS)
@pytest.mark.parametrize("use", ["fp8_attention", "fusion,fp8_attention"])
def test_fp8_attention_takes_each_blocks_self_attention(device, family, use):
    model = denoiser(family, head=128).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    given = inputs(family, model.proj_out.weight, rows=12, columns=13)
    found, tally = tallied(optim.accelerate(model, use), **given)
    assert (tally.counts["fp8_attention"], tally.skipped) == (BLOCKS[family], {})
    assert 1e-4 < relative_error(found[0], model(**given)[0]) < 0.1


def test_fp8_attention_leaves_a_masked_attention_alone():
    model = denoiser("qwen", head=64)
    given = inputs("qwen", model.proj_out.weight) | {"encoder_hidden_states_mask": torch.arange(10).view(2, 5) > 1}
    found, tally = tallied(optim.accelerate(model, "fp8_attention"), **given)
    assert (torch.equal(found[0], model(**given)[0]), "mask" in tally.skipped["fp8_attention"]) == (True, True)


@pytest.mark.parametrize("name", dit.FAMILIES)
def test_a_block_on_the_triton_kernels_is_traced_for_any_number_of_tokens(name, monkeypatch):
    """Tracing launches nothing, so it needs no GPU."""
    gpu = pytest.importorskip("optim.kernels.dit.gpu")
    from optim.aot import sizes, tracing

    family = next(family for family in BLOCKS if name.lower().startswith(family))
    model, calls = denoiser(family), []
    optim.accelerate(model, "fp8", keep_originals=False)
    block = next(part for part in optim.fuse(model).modules() if type(part).__name__ == name)
    twin = next(part for part in model.modules() if type(part).__name__ == name)
    twin.register_forward_pre_hook(
        lambda _, *call: calls.append(torch.utils._pytree.tree_flatten(call)), with_kwargs=True
    )
    for batch, rows, words in ((2, 4, 5), (3, 7, 9), (1, 4, 5)):
        model(**inputs(family, model.proj_out.weight, batch, rows, words=words))
    monkeypatch.setattr(dit_blocks, "row_kernels", lambda x: gpu)
    program, count = tracing.export(block, *calls[0], dynamic=True)
    assert any("triton" in str(node.target) for node in program.graph.nodes)
    condition = sizes.condition(program, count)
    assert [sizes.holds(condition, list(filter(torch.is_tensor, call[0]))) for call in calls] == [True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("family", BLOCKS)
def test_every_switch_engages_on_a_gpu_and_one_package_serves_every_size(family, tmp_path):
    model = denoiser(family, head=128, **{"num_single_layers": 0} if family == "flux" else {})
    model, store = model.to("cuda", torch.bfloat16), Store(tmp_path)
    fast = optim.accelerate(model, "all", store=store)
    for batch, rows, words in ((2, 4, 5), (3, 9, 16), (2, 17, 7)):
        for _ in range(5):
            given = inputs(family, model.proj_out.weight, batch, rows, words=words)
            found, tally = tallied(fast, **given)
            assert relative_error(found[0], model(**given)[0]) < 0.1
            assert (tally.counts["aoti"], tally.counts["fusion"]) == (2, 2), tally.skipped
        assert (list(tally.skipped), tally.counts["steady_graph"]) == (["predictor_graph"], 1), tally.skipped
        store.compile = False
