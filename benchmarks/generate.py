"""transformers' `generate` at Qwen3-1.7B's shapes, before and after `optim.accelerate`. The weights are random.

python -m benchmarks.generate --out benchmarks/results/generate.json
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import torch
import transformers

import optim
from optim import hardware
from optim.measure.rounds import versions

QWEN3_1_7B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
TINY = {**QWEN3_1_7B, "vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
PROMPT_TOKENS, STOCK_TOKENS = 32, 64
QWEN_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


@dataclass(frozen=True)
class Case:
    use: str
    sampled: bool = False
    batch: int = 1


CASES = (
    Case("none"),
    Case("fusion,steady_graph"),
    Case("int8,fusion,steady_graph"),
    Case("fp8,fusion,steady_graph"),
    Case("fp8,fusion,steady_graph", sampled=True),
    Case("fp8,fusion,steady_graph", batch=64),
    Case("int8,fusion,steady_graph", batch=64),
)


class Bench:
    def __init__(self, sizes: dict[str, Any], tokens: int) -> None:
        self.device, self.tokens = torch.device("cuda" if torch.cuda.is_available() else "cpu"), tokens
        config = transformers.Qwen3Config(**sizes, pad_token_id=0)
        with self.device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.accelerator = optim.Accelerator(model.eval())
        self.prompts = torch.randint(1, config.vocab_size, (64, PROMPT_TOKENS), device=self.device)

    def measure(self, case: Case, runs: int) -> dict[str, Any]:
        """Whole calls, with the prompt and transformers' own preparation. The stock model makes fewer tokens."""
        model: Any = self.accelerator.under(case.use)
        tokens = min(self.tokens, STOCK_TOKENS) if case.use == "none" else self.tokens
        self.rate(model, case, 4 if case.use == "none" else tokens)
        with optim.Tally().active() as tally:
            rates = [self.rate(model, case, tokens) for _ in range(runs)]
        spread = {"lowest": round(min(rates), 1), "highest": round(max(rates), 1)}
        ran = {"engaged": sorted(tally.counts.keys() & optim.CHOICES), "skipped": tally.skipped}
        return {
            **vars(case),
            "new_tokens": tokens,
            "tokens_per_second": round(statistics.median(rates), 1),
            **spread,
            **ran,
        }

    def rate(self, model: Any, case: Case, tokens: int) -> float:
        ids, settings = self.prompts[: case.batch], QWEN_SAMPLING if case.sampled else {"do_sample": False}
        mask, began = torch.ones_like(ids), time.perf_counter()
        made = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **settings).cpu()
        return made[:, PROMPT_TOKENS:].numel() / (time.perf_counter() - began)

    def report(self, cases: tuple[Case, ...], runs: int) -> dict[str, Any]:
        return {
            "device": hardware.device_name(self.device),
            "date": date.today().isoformat(),
            "versions": {**versions(), "transformers": transformers.__version__},
            "weights": "seeded",
            "prompt_tokens": PROMPT_TOKENS,
            "runs": runs,
            "cases": [self.measure(case, runs) for case in cases],
        }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try this on a CPU")
    parser.add_argument("--aoti", action="store_true", help="also time `all`, which first compiles for a minute")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    cases = (*CASES, Case("all")) if args.aoti else CASES
    text = json.dumps(Bench(TINY if args.tiny else QWEN3_1_7B, args.tokens).report(cases, args.runs), indent=1)
    print(text)
    if args.out:
        args.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
