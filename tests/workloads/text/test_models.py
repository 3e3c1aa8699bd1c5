"""Random checkpoints of each architecture, saved by transformers, against transformers."""

import json

import pytest
import torch
import transformers

from optim import Options, Sampling, Store
from tests.helpers import CPU, randomised, relative_error
from tests.workloads.text.folders import edit
from zerostream.core.errors import CheckpointError
from zerostream.weights.hub import Source
from zerostream.workloads.text import loader
from zerostream.workloads.text.chat import SeededChat
from zerostream.workloads.text.engine import TextEngine, TextRequest

SHAPE = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 6, "vocab_size": 99}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama": ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}}),
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"num_key_value_heads": 3, "head_dim": 16, "sliding_window": None}),
    "qwen3": ("qwen3", {"num_key_value_heads": 3, "head_dim": 24}),
}


def saved(folder, name):
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size="50KB")
    return model


@pytest.mark.parametrize("use", ["none", "fusion"])
@pytest.mark.parametrize("name", MODELS)
def test_step_by_step_logits_equal_transformers(tmp_path, name, use):
    assert_equal_logits(tmp_path, saved(tmp_path, name), use)


def test_a_trained_head_is_kept_though_the_config_says_tied(tmp_path):
    saved(tmp_path, "biases")
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    assert_equal_logits(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_rope_scaling_added_by_hand_wins_as_in_transformers(tmp_path):
    saved(tmp_path, "linear")
    edit(tmp_path / "config.json", rope_scaling={"type": "linear", "factor": 7.0})
    assert_equal_logits(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_one_weight_file_wins_over_stale_shards_as_in_transformers(tmp_path):
    saved(tmp_path, "qwen3")
    saved(tmp_path / "new", "qwen3").save_pretrained(tmp_path / "whole")
    (tmp_path / "whole" / "model.safetensors").rename(tmp_path / "model.safetensors")
    assert_equal_logits(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def assert_equal_logits(folder, oracle, use="none"):
    config = loader.read_config(folder)
    engine = TextEngine(config, loader.load_network(config, Source(str(folder)))[0], SeededChat(99), Store())
    tokens = torch.randint(3, 99, (30,), device=CPU)
    request = TextRequest(seed=0, max_steps=20, prompt=tuple(tokens[:10].tolist()), sampling=Sampling())
    logits = torch.cat([logits for _, logits in engine.draws(request, Options.parse(use), tokens[10:])])
    assert relative_error(logits, oracle(tokens[None]).logits[0, 9:-1]) < 1e-5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "'gpt2' (GPT2LMHeadModel)"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "'yarn'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"use_sliding_window": True}, "Sliding-window"),
        ({"model_type": "mistral"}, "Sliding-window"),  # its default
        ({"model_type": "mistral", "sliding_window": 64}, "Sliding-window"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "Sliding-window"),
        ({"hidden_size": "48"}, "hidden_size"),
        ({"num_hidden_layers": None}, "num_hidden_layers"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"partial_rotary_factor": 0.5}, "Partial RoPE"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(tmp_path, change, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPE, **change}))
    with pytest.raises(CheckpointError) as caught:
        loader.read_config(tmp_path)
    assert named in str(caught.value)
