"""The work that `benchmarks.transcription` times, and vLLM's side of it. This imports nothing from zerostream."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

RATE, SECONDS, TOKENS, WINDOWS = 16_000, 30, 100, 128
"""A window, with about the tokens that half a minute of speech has."""


def measure(transcribe: Callable[[list[Any]], None], count: int) -> dict[str, Any]:
    """Every window is fresh noise, so that no cache helps. The first two rounds pay for the set-up."""
    noise = np.random.default_rng(0)

    def rounds(size: int, number: int) -> list[float]:
        taken = []
        for _ in range(2 + number):
            sounds = list(noise.random((size, SECONDS * RATE), np.float32) - 0.5)
            start = time.perf_counter()
            transcribe(sounds)
            taken.append(round((time.perf_counter() - start) * 1e3, 2))
        return taken[2:]

    one, many = rounds(1, 7), rounds(count, 3)
    factor = round(count * SECONDS * 1e3 / statistics.median(many))
    return {"one_ms": statistics.median(one), "realtime_factor": factor, "one_runs_ms": one, "many_runs_ms": many}


def main(model: str, count: str, answer: str) -> None:
    """It is spared the rules for timestamps, which would only slow it."""
    from vllm import LLM, SamplingParams

    engine = LLM(
        model, load_format="dummy", dtype="bfloat16", max_num_seqs=int(count), limit_mm_per_prompt={"audio": 1}
    )
    opening = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    sampling = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)

    def transcribe(sounds: list[Any]) -> None:
        prompts = [{"prompt": opening, "multi_modal_data": {"audio": (samples, RATE)}} for samples in sounds]
        made = {len(each.outputs[0].token_ids) for each in engine.generate(prompts, sampling, use_tqdm=False)}
        if made != {TOKENS}:
            raise SystemExit(f"vLLM made {made} tokens, not {TOKENS}.")

    Path(answer).write_text(json.dumps({"engine": f"vLLM {version('vllm')}", **measure(transcribe, int(count))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
