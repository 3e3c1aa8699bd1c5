"""8-bit models on disk: through `optim.save`, and through the stock `save_pretrained`. The weights are random."""

import pytest
import torch
import transformers

import optim
from optim import Store
from tests.helpers import randomised, relative_error
from tests.optim.accelerator.pipes import denoiser
from tests.optim.accelerator.test_generate import chat_model
from tests.optim.accelerator.test_stock import Stack, generating, tallied
from tests.optim.fusion.test_dit import inputs

IDS = torch.tensor([[3, 4, 5]])


def logits(model):
    return model(IDS, **{"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}).logits


@pytest.mark.parametrize("convert", [optim.fp8, optim.int8])
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_an_8_bit_model_comes_back_the_same_by_either_route(family, convert, tmp_path):
    model = chat_model() if family == "llama" else generating(family)
    model = type(model)(model.config).eval()  # with its tied weights equal
    model.generation_config.no_repeat_ngram_size = 3
    small = convert(model)
    optim.save(small, tmp_path / "small")
    loaded = optim.load(tmp_path / "small")
    assert (type(loaded), loaded.generation_config.no_repeat_ngram_size) == (type(model), 3)
    assert torch.equal(logits(loaded), logits(small))
    assert optim.fp8_report(loaded) == optim.fp8_report(small)
    with pytest.raises(OSError, match="no file named"):
        type(model).from_pretrained(tmp_path / "small")

    small.save_pretrained(tmp_path / "stock")
    assert relative_error(logits(type(model).from_pretrained(tmp_path / "stock")), logits(small)) < 1e-5
    sizes = [next((tmp_path / name).glob("*.safetensors")).stat().st_size for name in ("small", "stock")]
    assert sizes[1] - sizes[0] > optim.fp8_report(small).bytes_before / 2


def test_a_transformed_part_inside_a_stock_model_is_saved_as_the_stock_class_reads_it(tmp_path):
    model = chat_model()
    model.model = optim.aoti(optim.int8(model.model), store=Store(tmp_path, compile=False))
    model.save_pretrained(tmp_path)
    found = logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert relative_error(found, tallied(logits, model)[0]) < 1e-5


@pytest.mark.parametrize("family", ["flux", "qwen", "wan"])
def test_a_diffusion_transformer_ships_in_8_bits_and_is_accelerated_again(device, family, tmp_path):
    model = denoiser(family).to(device, torch.bfloat16)
    given, fast = inputs(family, model.proj_out.weight), optim.accelerate(model, "fp8,fusion", keep_originals=False)
    optim.save(fast, tmp_path / "small")
    found, tally = tallied(optim.accelerate(optim.load(tmp_path / "small", device=device), "fp8,fusion"), **given)
    assert (torch.equal(found[0], fast(**given)[0]), set(tally.counts), tally.skipped) == (True, {"fp8", "fusion"}, {})
    fast.save_pretrained(tmp_path / "stock")
    stock = type(model).from_pretrained(tmp_path / "stock").to(device, torch.bfloat16)
    assert relative_error(stock(**given)[0], found[0]) < 0.1


def test_a_cast_keeps_the_8_bits_and_plain_weights_are_not_loaded_over_them():
    model, x = randomised(Stack()), torch.randn(4, 8)
    small = optim.fp8(model)
    expected, linear = small(x), small.body[0][0]
    assert relative_error(small.double()(x.double()), expected) < 1e-5
    assert (linear.stored.dtype, linear.scale.dtype, linear.weight.dtype) == (
        torch.float8_e4m3fn,
        torch.float32,
        torch.float64,
    )
    small.load_state_dict(small.state_dict())
    with pytest.raises(RuntimeError, match="cannot be written"):
        small.load_state_dict(model.state_dict(), strict=False)


def test_any_other_model_is_loaded_over_one_of_its_kind_and_mistakes_are_named(tmp_path):
    small, x = optim.int8(Stack()), torch.randn(4, 8)
    with pytest.raises(ValueError, match="no 8-bit linears"):
        optim.save(Stack(), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"not written by optim\.save"):
        optim.load(tmp_path)
    optim.save(small, tmp_path)
    assert torch.equal(optim.load(tmp_path, Stack())(x), small(x))
    with pytest.raises(ValueError, match="pass one as `model`"):
        optim.load(tmp_path)
    with pytest.raises(ValueError, match="does not fit this Linear"):
        optim.load(tmp_path, torch.nn.Linear(8, 8))
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        optim.load(tmp_path, Stack())
