"""Fusion on transformers' own text models, with random weights. The unfused model is the oracle."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import optim
from optim import Store, Tally, Unavailable
from optim.kernels.decode import reference
from tests.helpers import CPU, randomised, relative_error

FAMILIES = ["llama", "qwen3", "qwen3_5_text"]
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def stock(family, layers=2, device=CPU, dtype=torch.float32):
    extra = {"rms_norm_eps": 0.01}
    if family == "qwen3_5_text":
        extra["layer_types"] = [("full_attention", "linear_attention")[index % 2] for index in range(layers)]
        extra |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        extra |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config = AutoConfig.for_model(family, num_hidden_layers=layers, **SIZES, **TOKENS, **extra)
    return randomised(AutoModelForCausalLM.from_config(config)).to(device, dtype)


def prompt(device=CPU):
    tokens = torch.randint(1, 99, (2, 7), generator=torch.Generator().manual_seed(0))
    tokens[0, :2] = 0
    return {"input_ids": tokens.to(device), "attention_mask": (tokens != 0).long().to(device)}


@pytest.mark.parametrize("layers", [1, 2, 5])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_same_logits_with_every_add_fused(family, layers, device):
    model = stock(family, layers, device)
    how = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, fused = model.generate(**prompt(device), **how), optim.fuse(model)
    with Tally().active() as tally:
        found = fused.generate(**prompt(device), **how)
    assert torch.equal(found.sequences, expected.sequences)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-3
    assert tally.counts == {"fusion": 6 * 2 * layers}


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_rounded_where_the_original_rounds_it(family, device):
    model = stock(family, 2, device, torch.bfloat16)
    found, expected = (form(**prompt(device)).logits[1] for form in (optim.fuse(model), model))
    assert relative_error(found, expected) <= (0.05 if device.type == "cuda" else 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_and_checkpoint_names_are_the_original_s(family):
    model = stock(family, 3)
    fused = optim.fuse(model)
    for how in ({}, {"return_dict": False}):
        found, expected = (
            form.model(**prompt(), output_hidden_states=True, use_cache=False, **how)[-1] for form in (fused, model)
        )
        assert len(expected) == 4
        torch.testing.assert_close(found, expected)
    assert fused.state_dict().keys() == model.state_dict().keys()


def test_the_original_is_left_exactly_as_it_was():
    def anatomy():
        return [
            (part, {key: copy.copy(held) if isinstance(held, dict) else id(held) for key, held in vars(part).items()})
            for part in model.modules()
        ]

    model = stock("qwen3").train()
    logits, weights = model(**prompt()).logits, copy.deepcopy(model.state_dict())
    before, config = anatomy(), model.config.to_dict()
    optim.aoti(optim.fuse(optim.fp8(model)))
    optim.fuse(model)(**prompt(), output_hidden_states=True)
    assert (anatomy(), model.config.to_dict()) == (before, config)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(model(**prompt()).logits, logits)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("olmo2", r"there is no model\.layers\.0\.input_layernorm"),
        ("gemma2", r"model\.layers\.0 \(Gemma2DecoderLayer\) does more with its hidden states"),
        ("stablelm", r"input_layernorm \(LayerNorm\) is not an RMSNorm"),
    ],
)
def test_another_kind_of_layer_is_refused_with_the_cause(family, cause):
    config = AutoConfig.for_model(family, num_hidden_layers=2, **SIZES | {"head_dim": 12}, **TOKENS)
    with pytest.raises(Unavailable, match=cause):
        optim.fuse(randomised(AutoModelForCausalLM.from_config(config)))


def test_one_odd_layer_among_many_is_found():
    model = stock("llama", 5)
    model.model.layers[3].register_forward_hook(lambda layer, args, output: output * 2)
    with pytest.raises(Unavailable, match=r"model\.layers\.3 "):
        optim.fuse(model)
    model = stock("llama", 5)
    model.model.layers[4].post_attention_layernorm = nn.LayerNorm(48, bias=False)
    with pytest.raises(Unavailable, match=r"model\.layers\.4\.post_attention_layernorm"):
        optim.fuse(model)


def test_a_kernel_that_adds_wrongly_is_refused(monkeypatch):
    right = reference.add_norm
    monkeypatch.setattr(reference, "add_norm", lambda delta, *rest, **named: right(None, *rest, **named))
    with pytest.raises(Unavailable, match="differs from the original once fused"):
        optim.fuse(stock("llama"))


@pytest.mark.parametrize("earlier", [optim.fuse, optim.aoti])
def test_fusing_twice_or_after_aoti_is_an_error(earlier):
    with pytest.raises(ValueError, match="apply it once, and before aoti"):
        optim.fuse(earlier(stock("llama")))


def test_all_three_transforms_stack_and_say_that_a_cache_object_cannot_be_compiled(tmp_path, device):
    quantised = optim.fp8(stock("qwen3", 2, device))
    fast = optim.aoti(optim.fuse(quantised), store=Store(tmp_path))
    with Tally().active() as tally:
        found = fast.generate(**prompt(device), max_new_tokens=4, do_sample=False)
    assert torch.equal(found, quantised.generate(**prompt(device), max_new_tokens=4, do_sample=False))
    assert tally.counts == {"fusion": 4 * 2 * 2, "fp8": 4 * 2 * 7}
    assert "Qwen3DecoderLayer was given a DynamicCache" in tally.skipped["aoti"]


@pytest.mark.gpu
def test_fused_layers_replay_in_a_graph():
    model = stock("llama", 3, "cuda", torch.bfloat16)
    fused, causal = optim.fuse(model), torch.ones(1, 1, 7, 7, dtype=torch.bool, device="cuda").tril()
    graphed = optim.Graphed(lambda tokens: fused(tokens, causal, use_cache=False).logits)
    with Tally().active() as tally:
        for tokens in torch.randint(1, 99, (3, 1, 7), device="cuda"):
            assert relative_error(graphed(tokens), model(tokens).logits) < 0.03
    assert (tally.counts["steady_graph"], tally.counts["fusion"], tally.skipped) == (2, 3 * 6, {})


def test_running_out_of_memory_in_the_check_is_not_a_refusal():
    def full(*args):
        raise RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED")

    model = stock("llama")
    model.model.layers[0].mlp.register_forward_hook(full)
    with pytest.raises(RuntimeError, match=r"^NVML") as raised:
        optim.fuse(model)
    assert not isinstance(raised.value, optim.Unavailable)
