"""Transcribe English speech token by token with transformers' Whisper, under `aoti`, `fp8` and a graphed decode step.

python examples/whisper_stream.py [AUDIO] [--model openai/whisper-base]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import EncoderDecoderCache, StaticCache, TextStreamer, WhisperProcessor
from transformers import WhisperForConditionalGeneration as Whisper

import optim

RATE = 16_000
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def optimise(model: Whisper) -> Whisper:
    # FP8 pays where one row meets a whole matrix: in the decoder, apart from the projections of the audio.
    def per_token(name: str, linear: torch.nn.Linear) -> bool:
        return "decoder.layers" in name and not name.endswith(("encoder_attn.k_proj", "encoder_attn.v_proj"))

    # The decoder's layers take a cache object, which a package cannot. The graph covers those.
    return optim.aoti(optim.fp8(model, per_token), blocks="encoder.layers")


class Transcriber:
    """Greedy decoding, with what a graph needs: fixed shapes, state that stays in place, a position on the device."""

    def __init__(self, model: Whisper, graphed: bool) -> None:
        self.model, config = model, model.config
        lengths = (config.max_target_positions, config.max_source_positions)
        self.cache = EncoderDecoderCache(*(StaticCache(config, max_cache_len=length) for length in lengths))
        self.slots = torch.arange(config.max_target_positions, device=model.device).view(1, 1, 1, -1)
        self.position = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        self.next_step = optim.Graphed(self.step, enabled=graphed)

    def step(self, token: Tensor) -> Tensor:
        mask = torch.where(self.slots <= self.position, 0.0, -torch.inf).to(self.audio.dtype)
        hidden = self.model.model.decoder(
            token, mask, self.audio, self.cache, position_ids=self.position, use_cache=True
        )
        self.position += 1
        return self.model.proj_out(hidden.last_hidden_state)

    @torch.no_grad()
    def tokens(self, features: Tensor, prompt: list[int]) -> Iterator[int]:
        self.cache.reset()
        self.position.zero_()
        self.audio = self.model.model.encoder(features.to(self.model.device, self.model.dtype)).last_hidden_state
        first, *rest = torch.tensor(prompt, device=self.model.device).view(-1, 1, 1)
        logits = self.step(first)  # this one also caches the audio's keys and values, so it is not the graph's step
        for token in rest:
            logits = self.next_step(token)
        for _ in range(self.slots.numel() - len(prompt)):
            token = logits.argmax(-1)
            if (chosen := int(token)) == self.model.config.eos_token_id:
                return
            yield chosen
            logits = self.next_step(token)


def read(path: Path) -> np.ndarray:
    import av

    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(path) as file:
        frames = [part for frame in (*file.decode(audio=0), None) for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", nargs="?", type=Path, default=Path(__file__).with_name("austen.wav"))
    parser.add_argument("--model", default="openai/whisper-tiny", help="a multilingual Whisper")
    parser.add_argument("--pairs", type=int, default=8, help="timed runs of each arm")
    args = parser.parse_args()

    try:
        samples = read(args.audio)
    except (OSError, ValueError, IndexError) as error:
        parser.error(f"no audio could be read from {args.audio} ({error})")
    processor = WhisperProcessor.from_pretrained(args.model)
    windows = [
        processor(samples[start : start + 30 * RATE], sampling_rate=RATE, return_tensors="pt").input_features
        for start in range(0, len(samples), 30 * RATE)
    ]
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = Whisper.from_pretrained(args.model, dtype=dtype).to(device)
    plain, fast = Transcriber(model, graphed=False), Transcriber(optimise(model), graphed=True)
    print(optim.fp8_report(fast.model))

    with optim.Tally().active() as tally:
        printer = TextStreamer(processor.tokenizer, clean_up_tokenization_spaces=False)
        for window in windows:
            for token in fast.tokens(window, prompt):
                printer.put(torch.tensor([token]))
        printer.end()
        print(f"Ran: {dict(tally.counts)}\nSkipped: {tally.skipped}")
        arms = [lambda arm=arm: list(arm.tokens(windows[0], prompt)) for arm in (plain, fast)]
        print("Same tokens as the original:", arms[0]() == arms[1]())  # which also warms both up
        print("Optimised against original:", optim.compare(*arms, pairs=args.pairs, warmup=0))


if __name__ == "__main__":
    main()
