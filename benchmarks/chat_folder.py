"""Write a seeded chat model as a Qwen3 checkpoint, with a tokenizer that has a token for each word.

It states how to sample, so that no server falls back on defaults of its own.

python -m benchmarks.chat_folder seeded-8b FOLDER
"""

from __future__ import annotations

import sys
from pathlib import Path

import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.load import WORDS
from zerostream.workloads.text import Text

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


def write(name: str, folder: Path) -> None:
    text, special = Text(name), ["<|unknown|>", "<|im_start|>", "<|im_end|>"]
    (network, _), config, decoder = text.network, text.config, text.config.decoder
    known = dict.fromkeys([*special, "system", "user", "assistant", *WORDS])
    words = [*known, *(f"w{number}" for number in range(len(known), config.vocabulary))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, special[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    wrapped = transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token=special[2], chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)
    tensors = {
        source: part.clone()
        for own, sources in network.checkpoint_layout().items()
        for source, part in zip(
            sources, network.get_parameter(own).split([s[0] for s in sources.values()]), strict=True
        )
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt", "weights": "seeded"})
    sampling = {name: getattr(config.sampling, name) for name in ("temperature", "top_k", "top_p")}
    transformers.GenerationConfig(do_sample=True, eos_token_id=2, **sampling).save_pretrained(folder)
    transformers.AutoConfig.for_model(
        "qwen3",
        architectures=["Qwen3ForCausalLM"],
        dtype="bfloat16",
        vocab_size=config.vocabulary,
        hidden_size=decoder.width,
        intermediate_size=decoder.mlp_width,
        num_hidden_layers=decoder.layers,
        num_attention_heads=decoder.heads,
        num_key_value_heads=decoder.kv_heads,
        head_dim=decoder.head_dim,
        rope_theta=decoder.rope_theta,
        max_position_embeddings=config.capacity,
        tie_word_embeddings=config.tied,
        eos_token_id=2,
    ).save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
