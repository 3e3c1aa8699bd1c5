"""The best other engines, each as its authors intend it to be run. These import nothing from zerostream."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version

import torch

from benchmarks.work import BLOCKS, FILLING_BLOCKS, FRAMES, PROMPT_TOKENS, SENTENCE, TOKENS, Measure, timed


def speech(model: str) -> Measure:
    from faster_qwen3_tts import FasterQwen3TTS

    engine, name = FasterQwen3TTS.from_pretrained(model), f"faster-qwen3-tts {version('faster-qwen3-tts')}"

    def speak(size: int, frames: int = FRAMES) -> Iterator[float]:
        chunks = engine.generate_custom_voice_streaming(
            SENTENCE, "aiden", "English", chunk_size=size, max_new_tokens=frames, min_new_tokens=frames
        )
        return (len(samples) / rate for samples, rate, _ in chunks)

    for size in (8, 1):
        list(speak(size))
    return lambda: [
        {"engine": f"{name}, chunks of {size}", **timed(partial(speak, size), runs)} for size, runs in ((8, 3), (1, 1))
    ]


def text(model: str) -> Measure:
    """A static cache makes `generate` compile its step, with CUDA graphs. It delivers the whole reply at once."""
    import transformers

    shape = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.AutoConfig.for_model("qwen3", **shape, **heads, vocab_size=151936, tie_word_embeddings=True)
    with torch.device("cuda"):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(1000, (1, PROMPT_TOKENS), device="cuda")
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}

    def reply() -> Iterator[float]:
        output = network.generate(prompt, max_new_tokens=TOKENS, cache_implementation="static", **sampling)
        yield len(output[0].tolist()) - PROMPT_TOKENS

    for _ in range(2):
        list(reply())
    if not hasattr(network, "_compiled_call"):
        raise SystemExit("transformers did not compile its step, so this would not be a fair peer.")
    name = f"transformers {transformers.__version__}, static cache and torch.compile"
    return lambda: [{"engine": name, **timed(reply, 3), "first_ms": None}]


def video(model: str) -> Measure:
    """The five transformer passes of a block, with no text encoder and no decoder."""
    from flashdreams.recipes.wan.transformer.wan21 import Wan21TransformerConfig

    with torch.device("cuda"):
        network = Wan21TransformerConfig(len_t=3, window_size_t=9, sink_size_t=3).setup().cuda()
    for weight in network.parameters():
        if weight.ndim > 1 and not weight.any():  # zeros would run faster than real weights do
            weight.normal_(0, 0.02)
    like = torch.zeros((), device="cuda", dtype=torch.bfloat16)
    words = like.new_empty(1, 512, 4096).normal_()
    state = network.initialize_autoregressive_cache(height=60, width=104, text_embeddings=words)
    latents = like.new_empty(network.latent_shape).normal_()  # the shape is known only once there is a cache

    def blocks(indices: range) -> Iterator[float]:
        for index in indices:
            state.start(index)
            for step in (1000, 937.5, 833.3, 625, 0):
                network.predict_flow(latents, like + step, state)
            state.finalize(index)
            torch.cuda.synchronize()
            yield 12

    list(blocks(range(FILLING_BLOCKS)))
    name = f"flashdreams {version('flashdreams')}, without decoding"
    return lambda: [{"engine": name, **timed(lambda: blocks(range(FILLING_BLOCKS, BLOCKS)), 1), "first_ms": None}]
