"""Whole pipelines against their stock selves. The diffusers ones are small, with random weights."""

import copy
import gc
import math
import weakref

import numpy as np
import pytest
import torch
import transformers

import optim
from optim import Store
from optim.accelerator.stock import SIGHTINGS
from optim.quantisation.base import QuantisedLinear
from tests.helpers import relative_error
from tests.hub import downloaded
from tests.optim.accelerator import pipes
from tests.optim.accelerator.pipes import FAMILIES, draw, lora
from tests.optim.accelerator.test_stock import bert, tallied

pytestmark = pytest.mark.usefixtures("exact_convolutions")


def kinds(tally):
    return [cost.kind for cost in tally.paid]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pipeline_gives_its_stock_picture_and_says_what_each_component_got(device, family, tmp_path):
    pipe = pipes.pipeline(family).to(device)
    expected, main = draw(pipe), "unet" if family == "sdxl" else "transformer"
    graphed = optim.accelerate(pipe, "steady_graph")
    for _ in range(3 if device.type == "cuda" else 1):
        found, tally = tallied(draw, graphed)
        assert relative_error(found, expected) <= (1e-4 if device.type == "cuda" else 0)  # a graph's masks are explicit
    assert (tally.components[main].counts["steady_graph"] > 0) == (device.type == "cuda"), tally.skipped
    assert relative_error(tallied(draw, optim.accelerate(pipe, "fusion"))[0], expected) < 1e-4

    fast = optim.accelerate(pipe, "all", store=Store(tmp_path, compile=False))
    found, tally = tallied(draw, fast)
    assert 0 < relative_error(found, expected) < 0.1
    assert tally.components.keys() == {
        name for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)
    }
    assert tally.components[main].counts.keys() >= {"fp8"} | ({"fusion"} if family != "sdxl" else set())
    for name, part in tally.components.items():
        assert part.counts.keys() | part.skipped.keys() >= set(optim.SWITCHES) - {"steady_graph"}
        assert ("fp8" in part.counts) == (name == main)
    assert (type(fast), fast.scheduler is pipe.scheduler, torch.equal(draw(pipe), expected)) == (
        type(pipe),
        False,
        True,
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pipeline_is_ablated_with_a_psnr_and_its_snippet_runs(device, family):
    def run(pipe):
        return draw(pipe, 16, 16, num_inference_steps=1, output_type="np")

    pipe = pipes.pipeline(family).to(device)
    report = optim.ablate(pipe, run, "fp8", budget=0.1)
    squared = np.mean((run(pipe) - tallied(run, optim.accelerate(pipe, "fp8"))[0]) ** 2)
    assert report.effects[0].fidelity.psnr == pytest.approx(-10 * math.log10(squared), abs=0.01)
    assert all(words in str(report) for words in (type(pipe).__name__, " dB", " got fp8.", "vae got nothing. No fp8"))
    scope = {"model": pipe}
    exec(report.snippet, scope)
    assert np.abs(tallied(run, scope["fast"])[0] - run(pipe)).mean() < 0.05


@pytest.mark.parametrize("keep_originals", [True, False])
@pytest.mark.parametrize("family", ["flux", "sdxl"])
def test_loras_are_followed_through_every_change(device, family, keep_originals):
    pytest.importorskip("peft")
    twin = pipes.pipeline(family).to(device)
    pipe, scaled = copy.deepcopy(twin), "joint_attention_kwargs" if family == "flux" else "cross_attention_kwargs"
    fast = optim.accelerate(pipe, "int8,fusion,steady_graph", keep_originals=keep_originals)
    files = {"a": lora(twin), "b": lora(twin, 2, ("to_k", "to_v"), seed=2)}
    before = draw(twin, 16, 16)
    tallied(draw, fast, 16, 16)
    for change, given in (
        (lambda p: p.load_lora_weights(dict(files["a"]), adapter_name="a"), {}),
        (lambda p: None, {scaled: {"scale": 0.3}}),
        (lambda p: p.disable_lora(), {}),
        (lambda p: p.enable_lora(), {}),
        (lambda p: p.set_adapters("a", -1.0), {}),
        (lambda p: p.load_lora_weights(dict(files["b"]), adapter_name="b"), {}),
        (lambda p: p.set_adapters(["a", "b"], [1.0, 0.5]), {}),
        (lambda p: p.unload_lora_weights(), {}),
    ):
        change(twin), change(fast)
        expected, (found, tally) = draw(twin, 16, 16, **given), tallied(draw, fast, 16, 16, **given)
        assert relative_error(found, expected) < min(0.03, relative_error(before, expected) / 2)
        assert (tally.counts["int8"] > 0, tally.counts["fusion"] > 0) == (True, family == "flux"), tally.skipped
        before = expected


def test_a_lora_that_is_merged_and_unloaded_between_two_calls_is_seen_and_spares_the_original():
    pytest.importorskip("peft")
    pipe = pipes.pipeline("flux")
    twin, fast, before = copy.deepcopy(pipe), optim.accelerate(pipe, "int8"), draw(pipe)
    draw(fast)
    for each in (twin, fast):
        each.load_lora_weights(lora(pipe))
        each.fuse_lora()
        each.unload_lora_weights()
    assert relative_error(draw(fast), draw(twin)) < 0.01 < relative_error(before, draw(twin))
    assert torch.equal(draw(pipe), before)


@pytest.mark.parametrize("undo", ["unfuse_lora", "disable_lora"])
def test_undoing_a_merge_that_was_made_before_spares_the_original(undo):
    pytest.importorskip("peft")
    pipe = pipes.pipeline("flux")
    bare = draw(pipe, 16, 16)
    pipe.load_lora_weights(lora(pipe))
    pipe.fuse_lora()
    fast, merged = optim.accelerate(pipe, "fusion"), draw(pipe, 16, 16)
    getattr(fast, undo)()
    assert relative_error(draw(fast, 16, 16), merged if undo == "unfuse_lora" else bare) < 1e-4
    assert torch.equal(draw(pipe, 16, 16), merged)


def test_a_text_encoders_lora_is_followed_and_merging_it_spares_the_original():
    config = pytest.importorskip("peft").LoraConfig(r=4, target_modules=["v_proj", "fc1"], init_lora_weights=False)
    pipe = pipes.pipeline("flux")
    fast = optim.accelerate(pipe, "fusion")
    before = draw(pipe, 16, 16)
    draw(fast, 16, 16)
    fast.text_encoder.add_adapter(config)
    adapted = draw(fast, 16, 16)
    fast.fuse_lora(components=["text_encoder"])
    assert relative_error(draw(fast, 16, 16), adapted) < 1e-4 < relative_error(adapted, before)
    assert torch.equal(draw(pipe, 16, 16), before)


def test_the_original_and_the_clone_have_loras_of_their_own_and_a_mix_up_is_named():
    pytest.importorskip("peft")
    pipe = pipes.pipeline("flux")
    pipe.load_lora_weights(lora(pipe), adapter_name="a")
    fast, before = optim.accelerate(pipe, "fusion"), draw(pipe)
    fast.set_adapters("a", 0.2)
    assert (tallied(draw, fast)[1].skipped, torch.equal(draw(pipe), before)) == ({}, True)
    pipe.disable_lora()
    with pytest.warns(UserWarning, match="the original's were changed after accelerate"):
        draw(fast)


@pytest.mark.parametrize("first", [True, False])
def test_an_offloaded_pipeline_runs_as_it_is_and_says_so_at_every_call(first):
    pytest.importorskip("accelerate")
    pipe = pipes.pipeline("flux")
    expected = draw(pipe, 16, 16)
    if first:
        pipe.enable_model_cpu_offload(device="cpu")
    fast = optim.accelerate(pipe, "int8")
    if not first:
        fast.enable_model_cpu_offload(device="cpu")
    for _ in range(2):
        found, tally = tallied(draw, fast, 16, 16)
        assert (torch.equal(found, expected), "offloaded" in tally.skipped["int8"]) == (True, True)


def test_giving_up_the_originals_frees_them_and_refuses_a_merge():
    pytest.importorskip("peft")
    pipe = pipes.pipeline("flux")
    expected, weight = (
        draw(optim.accelerate(pipe, "fp8")),
        weakref.ref(pipe.transformer.transformer_blocks[0].attn.to_q.weight),
    )
    fast = optim.accelerate(pipe, "fp8", keep_originals=False)
    gc.collect()
    assert (weight(), torch.equal(draw(fast), expected)) == (None, True)
    assert not any(isinstance(part, QuantisedLinear) for part in (*fast.vae.modules(), *fast.text_encoder.modules()))
    fast.load_lora_weights(lora(pipe))
    with pytest.raises(RuntimeError, match="8-bit weight cannot be written"):
        fast.fuse_lora()
    with pytest.raises(ValueError, match="needs fp8 or int8"):
        optim.accelerate(pipe, "fusion", keep_originals=False)


def test_an_autoencoders_decode_and_encode_are_accounted_for(device, tmp_path):
    vae, z = pipes.autoencoder().to(device), torch.randn(1, 4, 8, 8, device=device)
    fast = optim.accelerate(vae, "all", store=Store(tmp_path, compile=False))
    for _ in range(3):
        found, tally = tallied(fast.decode, z)
        assert torch.equal(found.sample, vae.decode(z).sample)
        assert "for Decoder" in tally.skipped["aoti"]
    assert tally.counts.keys() | tally.skipped.keys() == set(optim.SWITCHES)
    encoded, tally = tallied(fast.encode, found.sample)
    assert torch.equal(encoded.latent_dist.mean, vae.encode(found.sample).latent_dist.mean)
    assert "for Encoder" in tally.skipped["aoti"]


@pytest.mark.slow
def test_one_package_serves_every_length(device, tmp_path):
    model, paid = bert().to(device), []
    fast = optim.accelerate(model, "aoti", store=Store(tmp_path))
    for length in (9, 12, 15, 7, 9, 20):
        ids = torch.randint(2, 50, (1, length), device=device)
        found, tally = tallied(fast, ids)
        assert (tally.counts["aoti"], tally.skipped) == (2, {})
        assert relative_error(found[0], model(ids)[0]) < 1e-4
        paid += kinds(tally)
    assert paid.count("compile") == 1


@pytest.mark.gpu
def test_padded_batches_of_new_lengths_run_compiled_whether_or_not_their_masks_are_aligned(tmp_path):
    model, store = bert().cuda(), Store(tmp_path)
    fast = optim.accelerate(model, "aoti", store=store)

    def call(rows, length):
        ids = torch.randint(2, 50, (rows, length), device="cuda")
        mask = torch.arange(length, device="cuda") < length - torch.arange(rows, device="cuda")[:, None]
        found, tally = tallied(fast, ids, mask)
        assert relative_error(found[0], model(ids, mask)[0]) < 1e-4
        return tally.counts["aoti"], tally.skipped

    for length in (9, 16, 12) * SIGHTINGS:
        call(2, length)
    store.compile = False
    assert {length: call(3, length) for length in range(7, 41)} == dict.fromkeys(range(7, 41), (2, {}))


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.odd = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.odd(x) if x.shape[0] % 2 else self.even(x)


@pytest.mark.slow
def test_a_block_that_branches_on_its_size_gets_a_package_for_each_range(device, tmp_path):
    model, store = torch.nn.Sequential(Branching(), Branching()).to(device).eval(), Store(tmp_path)

    def compiled(fast, rows):
        x = torch.randn(rows, 8, device=device)
        found, tally = tallied(fast, x)
        assert relative_error(found, model(x)) < 1e-5
        return tally.counts["aoti"] == 2

    fast = optim.accelerate(model, "aoti", store=store)
    assert [compiled(fast, rows) for rows in (3, 5, 4, 4, 4, 6, 7)] == [True, True, False, False, True, True, True]
    later = optim.accelerate(model, "aoti", store=Store(tmp_path, compile=False))
    assert ([compiled(later, rows) for rows in (8, 9)], len(store.packages())) == ([True, True], 2)


@pytest.mark.slow
def test_no_size_and_no_lora_costs_a_pipeline_another_compile(device):
    pytest.importorskip("peft")
    twin, store = pipes.pipeline("sdxl").to(device), Store()
    fast = optim.accelerate(copy.deepcopy(twin), "aoti", store=store)
    draw(fast)
    store.compile, file = False, lora(twin)
    for size, change in (
        ((48, 24), lambda p: None),
        ((16, 40), lambda p: p.load_lora_weights(dict(file), adapter_name="a")),
        ((32, 32), lambda p: p.set_adapters("a", 0.4)),
        ((24, 24), lambda p: p.disable_lora()),
        ((40, 40), lambda p: p.unload_lora_weights()),
    ):
        change(twin), change(fast)
        found, tally = tallied(draw, fast, *size)
        assert relative_error(found, draw(twin, *size)) < 1e-4
        assert (tally.skipped, "load" in kinds(tally), tally.components["vae"].counts["aoti"]) == ({}, False, 1)


def test_a_trained_transformers_pipeline_is_judged_on_its_logits():
    def run(pipe):
        (result,) = pipe("The plot is thin, but the acting is fine.")
        return f"{result['label']} ({result['score']:.6f})"

    folder = downloaded("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    pipe = transformers.pipeline("text-classification", folder, device="cpu")
    found, tally = tallied(run, optim.accelerate(pipe, "fusion,steady_graph"))
    assert (found, list(tally.components)) == (run(pipe), ["model"])
    assert run(optim.accelerate(pipe, "int8")) != run(pipe)
    report = optim.ablate(pipe, run, "int8", budget=0.1)
    assert (0 < report.arms[1].fidelity.latent_error < 0.1, report.arms[1].engaged) == (True, ["int8"])
    scope = {"model": pipe}
    exec(report.snippet, scope)
    assert run(scope["fast"]).split()[0] == found.split()[0]


def test_a_trained_sentence_encoder_gives_its_stock_embeddings():
    def run(encoder):
        return encoder.encode(["A lighthouse at dusk.", "Fog"], convert_to_tensor=True)

    library = pytest.importorskip("sentence_transformers")
    encoder = library.SentenceTransformer(downloaded("sentence-transformers/all-MiniLM-L6-v2"), device="cpu")
    assert torch.equal(tallied(run, optim.accelerate(encoder, "fusion,steady_graph"))[0], run(encoder))
    found, tally = tallied(run, optim.accelerate(encoder, "int8"))
    assert (0 < relative_error(found, run(encoder)) < 0.1, tally.counts) == (True, {"int8": 36})
    scope = {"model": encoder}
    exec(optim.ablate(encoder, run, "int8", budget=0.1).snippet, scope)
    assert relative_error(run(scope["fast"]), run(encoder)) < 0.1
