"""The model's own context, and what is kept on a GPU that is short of memory."""

from dataclasses import replace

import pytest
import torch
import transformers

from optim import Options
from tests.helpers import NONE, fixed, randomised, relative_error, run, runner_for
from tests.workloads.text.folders import byte_level, edit
from zerostream.core.errors import RequestError
from zerostream.frontends.cli import main
from zerostream.workloads.text import Text, memory
from zerostream.workloads.text.model import SEEDED, TextNetwork


@pytest.mark.slow
def test_at_32768_positions_the_logits_are_those_of_transformers(tmp_path, device):
    """Float32 rounds by 1e-7, and both sides take the same rounded angles, so 1e-4 leaves room for long sums alone."""
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 320}
    config = transformers.Qwen3Config(**shape, num_attention_heads=2, num_key_value_heads=1, eos_token_id=0)
    stock = randomised(transformers.Qwen3ForCausalLM(config))
    stock.model.layers[0].self_attn.q_norm.weight *= 6  # so that a few keys matter, and not the mean of them all
    stock.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    text, prompt = Text(str(tmp_path)), torch.randint(3, 300, (32_765,))
    assert text.config.capacity == 32_768
    request = replace(fixed(text.request("Hi", path="batched"), 4), prompt=tuple(prompt.tolist()))
    trace = runner_for(text, device, "float32").engine.trace(request, Options(fusion=True))
    expected = stock(torch.cat((prompt, trace.choices[:3].cpu()))[None], logits_to_keep=3).logits[0]
    assert relative_error(trace.outputs.cpu(), expected) < 1e-4


@pytest.mark.parametrize("path", ["single", "batched"])
def test_a_token_limit_is_cut_to_the_room_that_is_left(path):
    text = Text("seeded-tiny", max_context=20)
    receipt = run(runner_for(text), text.request("One two three", max_tokens=4096, seed=0, path=path)).receipt
    assert (receipt.steps, receipt.stop_reason) == (17, "max_tokens")


def test_what_may_outgrow_the_single_path_goes_to_the_batched_one(folder):
    edit(folder / "config.json", max_position_embeddings=40_960)
    text = Text(str(folder))
    asked = [text.request("Hi", max_tokens=count) for count in (100, 4096, 10**6)]
    assert [request.path for request in asked] == ["auto", "batched", "batched"]
    assert asked[2].max_steps + len(asked[2].prompt) == 40_960
    assert len(text.request("7" * 40_000).prompt) > 40_000


def test_the_flag_and_the_variable_lower_the_context_and_never_raise_it(monkeypatch, capsys):
    monkeypatch.setenv("ZEROSTREAM_MAX_CONTEXT", "999999")
    assert Text("seeded-tiny").config.capacity == 32_768
    assert main(["text", "a b c d e f", "--model", "seeded-tiny", "--max-context", "4"]) != 0
    assert "the limit is 3" in capsys.readouterr().err
    monkeypatch.setenv("ZEROSTREAM_MAX_CONTEXT", "32k")
    with pytest.raises(RequestError, match="whole number of tokens"):
        Text("seeded-tiny")


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_short_of_memory_the_originals_stay_on_the_host_and_a_batched_reply_is_the_same(monkeypatch, device, format):
    text, options = Text("seeded-tiny"), Options.parse([format, "fusion"])
    request, roomy = fixed(text.request("Hello there.", seed=0), 8), runner_for(text, device).engine
    monkeypatch.setattr(memory, "available_bytes", lambda device: 0)
    lean = runner_for(text, device).engine
    assert (roomy.lean, lean.lean, lean.model.table.device.type) == (False, True, "cpu")
    batched = replace(request, path="batched")
    assert torch.equal(lean.trace(batched, options).outputs, roomy.trace(batched, options).outputs)
    baseline = lean.trace(request, NONE)
    assert 0 < lean.fidelity(baseline, lean.trace(request, options, baseline)).kl < 0.02
    assert max(each.ndim for each in lean.variants[options].decoder.parameters()) == 1


@pytest.mark.parametrize(("name", "gigabytes", "short"), [("8b", 16, True), ("8b", 80, False), ("1.7b", 16, False)])
def test_only_a_model_that_crowds_its_card_is_lean(monkeypatch, name, gigabytes, short):
    monkeypatch.setattr(memory, "available_bytes", lambda device: gigabytes * 1e9)
    with torch.device("meta"):
        assert memory.is_short(TextNetwork(SEEDED[f"seeded-{name}"]), torch.device("cuda"), torch.bfloat16) == short
