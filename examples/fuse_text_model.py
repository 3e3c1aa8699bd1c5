"""Fold each residual add into the next RMSNorm in a stock Llama, Qwen3 or Qwen3.5 chat model, and `generate` as usual.

python examples/fuse_text_model.py [--model Qwen/Qwen3-0.6B]
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import optim

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
parser.add_argument("--pairs", type=int, default=8, help="timed runs of each arm")
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
chat = [{"role": "user", "content": args.prompt}]
given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)


def answer(form: Any) -> str:
    tokens = form.generate(**given, max_new_tokens=args.tokens, do_sample=False)
    return tokenizer.decode(tokens[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


fused = optim.fuse(model)

with optim.Tally().active() as tally:
    print(text := answer(fused))
print(f"Ran: {dict(tally.counts)}")
print("Same text as the original:", text == answer(model))  # which also warms both up
speedup = optim.compare(lambda: answer(model), lambda: answer(fused), pairs=args.pairs, warmup=0)
print("Optimised against original:", speedup)
