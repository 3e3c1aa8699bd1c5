"""`generate` through our decoder, with transformers' own as the oracle. The weights are random."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import optim
from optim import Tally
from optim.accelerator import sequences
from optim.layers.decoder import ARCHITECTURES
from tests.helpers import CPU, randomised, relative_error

LOSSLESS = "fusion,steady_graph"
SIZES = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
PROMPTS = torch.tensor([[0, 0, 0, 5, 6], [7, 8, 9, 10, 11], [0, 12, 13, 14, 15]])


def chat_model(family="qwen3", device=CPU, **changes):
    torch.manual_seed(1)
    extra = {"sliding_window": None} if family == "mistral" else {}
    config = AutoConfig.for_model(family, num_hidden_layers=2, **{**SIZES, **TOKENS, **extra, **changes})
    return randomised(AutoModelForCausalLM.from_config(config)).to(device)


@pytest.fixture(scope="module")
def pair(device):
    model = chat_model(device=device)
    return model, optim.accelerate(model, LOSSLESS)


def both(pair, ids=PROMPTS[1:2], **given):
    """What each model generates from one seed, and the fast one's tally."""
    ids, results = ids.to(pair[0].device), []
    for model in pair:
        torch.manual_seed(3)
        with Tally().active() as tally:
            results.append(model.generate(ids, **{"attention_mask": ids != 0, "max_new_tokens": 12, **given}))
    return *results, tally


@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.parametrize("use", ["steady_graph", LOSSLESS])
def test_greedy_tokens_are_transformers_own(device, family, use):
    model = chat_model(family, device)
    expected, found, tally = both((model, optim.accelerate(model, use)))
    assert torch.equal(found, expected)
    assert tally.counts["decoder"] == 1
    assert (tally.counts["fusion"] > 0) == ("fusion" in use)
    assert tally.skipped == ({} if device.type == "cuda" else {"steady_graph": "CUDA graphs need a GPU"})
    assert (tally.counts["steady_graph"] > 0) == (device.type == "cuda")


def stop_at_nine(ids, scores, **kwargs):
    return torch.full((len(ids),), ids.shape[1] >= 9, device=ids.device)


@pytest.mark.parametrize("ids", [PROMPTS[1:2], PROMPTS], ids=["one", "padded"])
@pytest.mark.parametrize(
    "given",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.4},
        {"do_sample": True, "top_k": 0, "top_p": 0.5, "num_return_sequences": 2},
        {"do_sample": True, "min_p": 0.2, "temperature": 1.5},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[3], [4, 5]], "use_cache": False},
        {"eos_token_id": list(range(20, 45))},
        {"eos_token_id": list(range(20, 90)), "min_new_tokens": 4},
        {"stopping_criteria": [stop_at_nine]},
        {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], -1)]},
        {"max_new_tokens": 1},
    ],
    ids=lambda given: ",".join(given),
)
def test_arguments_keep_their_meaning(pair, ids, given):
    expected, found, tally = both(pair, ids, **given)
    assert found.tolist() == expected.tolist()
    assert tally.counts["decoder"] == 1


def test_a_streamer_is_told_the_same(pair):
    class Listener(list):
        def put(self, value):
            self.append((value.tolist(), value.device))

        def end(self):
            self.append("end")

    both(pair, streamer=(heard := Listener()), eos_token_id=list(range(20, 35)))
    assert heard[: len(heard) // 2] == heard[len(heard) // 2 :]
    assert len(heard) >= 6


@pytest.mark.parametrize("ids", [PROMPTS[:1], PROMPTS], ids=["one", "several"])
def test_scores_and_a_cache_that_stock_generate_can_go_on_from_are_returned(pair, ids):
    asked = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "repetition_penalty": 2.0}
    expected, found, tally = both(pair, ids, **asked)
    assert (type(found), list(found), tally.counts["decoder"]) == (type(expected), list(expected), 1)
    torch.testing.assert_close((found.scores, found.logits), (expected.scores, expected.logits), atol=1e-3, rtol=1e-3)
    name, mask = list(found)[-1], nn.functional.pad(ids != 0, (0, 12), value=True).to(pair[0].device)
    further = [
        pair[0].generate(output.sequences, attention_mask=mask, max_new_tokens=5, **{name: output[name]})
        for output in (found, expected)
    ]
    assert torch.equal(*further)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"num_beams": 2}, "another strategy"),
        ({"prompt_lookup_num_tokens": 2}, "another strategy"),
        ({"output_hidden_states": True}, "takes no output_hidden_states"),
        ({"ids": PROMPTS.flip(1)}, "padding only on the left"),
    ],
)
def test_what_our_decoder_cannot_do_takes_the_stock_path_and_says_so(pair, given, words):
    expected, found, tally = both(pair, **given)
    assert torch.equal(found, expected)
    assert list(tally.counts) == ["fusion"]  # of the stock layers
    assert words in tally.skipped["decoder"]


def test_a_cache_of_the_callers_own_is_filled(pair):
    cache = transformers.DynamicCache()
    with Tally().active() as tally:
        pair[1].generate(PROMPTS[1:2].to(pair[0].device), past_key_values=cache, max_new_tokens=2)
    assert (cache.get_seq_length(), "takes no past_key_values" in tally.skipped["decoder"]) == (6, True)


@pytest.mark.parametrize("ids", [PROMPTS[1:2], PROMPTS[:2]], ids=["one", "padded"])
def test_a_reply_outgrows_its_cache(device, monkeypatch, ids):
    monkeypatch.setattr(sequences, "CAPACITY", 16)
    monkeypatch.setattr(sequences, "FIRST_ROOM", 8)
    model = chat_model(device=device)
    expected, found, _ = both((model, optim.accelerate(model, LOSSLESS)), ids, max_new_tokens=70)
    assert torch.equal(found, expected)


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 3


@pytest.mark.parametrize("change", ["hook", "adapter", "activation", "scaling"])
def test_a_model_that_is_not_quite_ours_keeps_its_own_layers(change):
    model = chat_model(hidden_act="gelu" if change == "activation" else "silu")
    layer = model.model.layers[1]
    if change == "hook":
        layer.mlp.register_forward_hook(lambda module, args, output: -output)
    if change == "adapter":
        layer.mlp.up_proj.__class__ = Adapted
    if change == "scaling":
        layer.self_attn.scaling *= 4
    expected, found, tally = both((model, optim.accelerate(model, "fusion")))
    assert torch.equal(found, expected)
    assert (tally.counts["decoder"], list(tally.skipped)) == (0, ["decoder"])


@pytest.mark.parametrize(("use", "bound"), [("fp8", 0.15), ("int8", 0.03)])
def test_8_bit_weights_reach_generate(device, use, bound):
    model = chat_model(device=device)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids)], "output_logits": True}
    pair = model, optim.accelerate(model, f"{use},{LOSSLESS}")
    expected, found, tally = both(pair, return_dict_in_generate=True, **forced)
    assert 1e-4 < relative_error(torch.cat(found.logits), torch.cat(expected.logits)) < bound
    assert tally.counts[use] == 11 * 2 * 4


def test_the_original_is_untouched_and_changes_to_the_clone_are_followed():
    model = chat_model()
    before = copy.deepcopy(model.state_dict()), set(vars(model))
    fast = optim.accelerate(model, "int8,fusion")
    with torch.inference_mode():
        both((model, fast))
    torch.testing.assert_close(model.state_dict(), before[0], atol=0, rtol=0)
    assert (set(vars(model)), type(fast)) == (before[1], type(model))

    fast = optim.accelerate(fast, "fusion")
    both((model, fast))
    model.model.layers[0].mlp.gate_proj.weight.neg_()
    model.generation_config = fast.generation_config = transformers.GenerationConfig(no_repeat_ngram_size=1)
    expected, found, tally = both((model, fast))
    assert (found.tolist(), tally.counts["int8"]) == (expected.tolist(), 0)
    assert both((model, copy.deepcopy(fast)))[1].tolist() == expected.tolist()


def test_calls_from_several_threads_do_not_mix(pair):
    prompts, replies = [row[None].to(pair[0].device) + 1 for row in PROMPTS], {}

    def ask(index):
        with Tally().active():
            replies[index] = pair[1].generate(prompts[index], max_new_tokens=20).tolist()

    threads = [threading.Thread(target=ask, args=(index,)) for index in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert replies == {index: pair[0].generate(ids, max_new_tokens=20).tolist() for index, ids in enumerate(prompts)}
