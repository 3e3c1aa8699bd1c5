import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import optim
from optim import Tally
from optim.quantisation.weight_only import operands
from tests.helpers import random_decoder, randomised, relative_error
from tests.optim.test_transforms import CONFIG, decode

BOUNDS = {optim.fp8: 0.1, optim.int8: 0.02}


def uneven(model):
    """Trained weights have a few columns that are far larger than the rest."""
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        linear.weight[:, ::16] *= 12
        linear.weight /= 3
    return model


@pytest.mark.parametrize("parts", ["qkv out gate_up down", "down", "qkv gate_up"])
def test_int8_in_a_decoder_has_only_row_scales_and_stays_near_the_original(device, parts):
    model = random_decoder(CONFIG, device)
    model.layers[0].attention_norm.weight[3] = 0
    plain = decode(model, model)
    with Tally().active() as tally:
        converted = optim.int8(model, lambda name, linear: name.rpartition(".")[2] in parts.split())
        found = decode(converted, model)
    assert tally.counts == {"int8": 5 * CONFIG.layers * len(parts.split())}
    assert 1e-4 < relative_error(found, plain) < 0.02
    assert relative_error(decode(optim.fuse(converted), model), found) < 1e-4
    assert torch.equal(decode(model, model), plain)


@pytest.mark.parametrize("rows", [1, 20])
def test_column_scales_cut_the_error_of_uneven_weights(device, rows):
    model, x = uneven(nn.Sequential(nn.Sequential(nn.Linear(256, 256)))).to(device), torch.randn(rows, 256).to(device)
    balanced, plain = (relative_error(optim.int8(model, columns=on)(x), model(x)) for on in (True, False))
    assert balanced < plain / 1.5
    with pytest.raises(ValueError, match="scales its input"):
        operands(optim.int8(model)[0][0])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 24)

    def forward(self, x):
        weight = self.inner.weight
        return F.linear(x.to(weight.dtype), weight) + (x @ weight.T)[..., : weight.shape[0]] + weight.data[:, 0]


@pytest.mark.parametrize("convert", BOUNDS)
def test_a_model_that_reads_a_weight_itself_gets_its_values(convert):
    attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)  # whose fast path reads every weight
    model, x = randomised(nn.Sequential(attention, Reader())), torch.randn(2, 3, 16)
    with torch.inference_mode():
        assert 0 < relative_error(convert(model)(x), model(x)) < BOUNDS[convert]


@pytest.mark.parametrize("convert", BOUNDS)
@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_the_defaults_convert_every_projection_of_t5_and_gpt2(convert, family):
    if family == "t5":
        sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, **sizes)).eval()
    else:
        config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
        model = randomised(transformers.GPT2LMHeadModel(config))
    fast = convert(model)
    given = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (form.generate(torch.tensor([[3, 4, 5]]), **given).logits[0] for form in (fast, model))
    assert optim.fp8_report(fast).kept == ("lm_head",)
    assert 0 < relative_error(found, expected) < BOUNDS[convert]


def test_a_linears_hooks_go_on_running():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4)))
    model[0][0].register_forward_hook(lambda module, args, output: output * 0)
    assert not optim.int8(model)(torch.ones(4)).any()
