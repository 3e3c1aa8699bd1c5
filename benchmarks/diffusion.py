"""One call of a diffusion transformer at full size, with random weights: stock, compiled with torchao, and accelerated.

    pip install torchao peft
    python -m benchmarks.diffusion

Each arm is a process. They all compile at once, on a model of a few layers, and then take the GPU one at a time.
It needs 80 GB. The result goes to `benchmarks/results/diffusion.json`, and its table is printed.
"""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from datetime import date
from functools import partial
from importlib import import_module, metadata
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch

import optim
from optim.fusion.verify import relative_error

RESULT = Path(__file__).parent / "results" / "diffusion.json"
MODELS = {"flux": "FLUX.1, 1024x1024", "qwen": "Qwen-Image, 1024x1024", "wan": "Wan 2.1 1.3B, 81 frames of 832x480"}
UNSEEN = (1152, 896)
CALLS = 5
LAYERS = {"flux": (1, 19), "qwen": (1, 60), "wan": (2, 30)}
"""Enough to meet every layout that a block is given, and the published number."""

Row = dict[str, Any]


class Worker(NamedTuple):
    family: str
    process: BaseProcess
    pipe: Connection


def build(family: str, whole: bool) -> Any:
    """The published configuration, in BF16, built on the GPU. Unless `whole`, it has only a few blocks."""
    import diffusers

    models: dict[str, Any] = {
        "flux": partial(diffusers.FluxTransformer2DModel, guidance_embeds=True, num_single_layers=38 if whole else 2),
        "qwen": diffusers.QwenImageTransformer2DModel,
        "wan": partial(diffusers.WanTransformer3DModel, num_attention_heads=12, ffn_dim=8960),
    }
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = models[family](num_layers=LAYERS[family][whole])
    torch.set_default_dtype(torch.float32)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):  # as `from_pretrained` leaves them
        if set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            tensor.data = tensor.data.float()
    return model.eval().requires_grad_(False)


def inputs(family: str, size: tuple[int, int] = (1024, 1024)) -> dict[str, Any]:
    generator, (rows, columns) = torch.Generator("cuda").manual_seed(1), (side // 16 for side in size)
    random = partial(torch.randn, generator=generator, device="cuda", dtype=torch.bfloat16)
    given = {"timestep": torch.full((1,), 500.0 if family == "wan" else 0.5, device="cuda"), "return_dict": False}
    if family == "wan":
        return given | {"hidden_states": random(1, 16, 21, 60, 104), "encoder_hidden_states": random(1, 512, 4096)}
    given["hidden_states"] = random(1, rows * columns, 64)
    if family == "qwen":
        return given | {"encoder_hidden_states": random(1, 128, 3584), "img_shapes": [[(1, rows, columns)]]}
    return given | {
        "encoder_hidden_states": random(1, 512, 4096),
        "pooled_projections": random(1, 768),
        "guidance": torch.full((1,), 3.5, device="cuda"),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).to("cuda", torch.bfloat16),
        "txt_ids": torch.zeros(512, 3, device="cuda", dtype=torch.bfloat16),
    }


def timed(model: Any, given: dict[str, Any]) -> tuple[float, Any]:
    """From an idle GPU to the result, so that no work on the host is hidden behind an earlier call."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    output = model(**given)[0]
    torch.cuda.synchronize()
    return round((time.perf_counter() - began) * 1e3, 2), output


def measure(model: Any, given: dict[str, Any], expected: Any, warm_ups: int, calls: int) -> Row:
    torch.cuda.empty_cache()  # for the arms that compile beside this one
    with optim.Tally().active() as early:
        first = [timed(model, given)[0] for _ in range(warm_ups)]
    torch.cuda.reset_peak_memory_stats()
    with optim.Tally().active() as tally:
        samples, outputs = zip(*(timed(model, given) for _ in range(calls)), strict=True)
    return {
        "ms": statistics.median(samples),
        "samples_ms": samples,
        "warm_up_ms": first,
        "compiles": sum(cost.kind == "compile" for cost in early.paid + tally.paid),
        "error": relative_error(outputs[-1], expected),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
        "engaged": sorted(+tally.counts),
        "skipped": tally.skipped,
    }


def peer(granularity: str, family: str, model: Any, calls: int) -> dict[str, Row]:
    torchao, given = import_module("torchao.quantization"), inputs(family)
    expected = model(**given)[0]
    rows = {"stock": measure(model, given, expected, 1, calls)} if granularity == "PerRow" else {}
    # Inductor keeps its default mode, as it does for `aoti`. torchao would turn on minutes of tuning.
    scales = getattr(torchao, granularity)()
    config = torchao.Float8DynamicActivationFloat8WeightConfig(granularity=scales, set_inductor_config=False)
    torchao.quantize_(model, config, lambda part, name: isinstance(part, torch.nn.Linear) and "blocks." in name)
    model.compile_repeated_blocks(fullgraph=True)
    return rows | {f"peer {granularity}": measure(model, given, expected, 1, calls)}


def ours(use: str, family: str, model: Any, calls: int) -> dict[str, Row]:
    given, other = inputs(family), inputs(family, UNSEEN)
    expected, fast = model(**given)[0], optim.accelerate(model, use)
    rows = {use: measure(fast, given, expected, 2, calls)}
    if (family, use) == ("flux", "all"):
        rows["unseen"] = measure(fast, other, model(**other)[0], 3, calls)
        targets = ["to_q", "to_k", "to_v"]
        model.add_adapter(import_module("peft").LoraConfig(r=16, target_modules=targets, init_lora_weights=False))
        fast = optim.accelerate(model, use)
        timed(fast, given)
        for each in (model, fast):
            each.set_adapters("default", 0.5)
        rows["lora"] = measure(fast, given, model(**given)[0], 2, calls)
    return rows


def smaller(family: str, model: Any, calls: int) -> dict[str, Row]:
    """Without the originals, and compiled for exactly the size that `ours` has not seen."""
    given = inputs(family, UNSEEN)
    expected = model(**given)[0]
    optim.accelerate(model, "fp8", keep_originals=False)
    exact = optim.accelerate(optim.aoti(optim.fuse(model)), "steady_graph")
    row = measure(exact, given, expected, 2, calls)
    del exact
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    optim.accelerate(model, "fp8,fusion")(**inputs(family))
    return {"exact": row, "without originals": {"peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)}}


def work(arm: Callable[..., dict[str, Row]], family: str, parent: Connection) -> None:
    """Compile, report, and wait for a turn on the GPU."""
    torch.set_grad_enabled(False)
    rows = arm(family, build(family, whole=False), 1)
    gc.collect()
    torch.cuda.empty_cache()
    parent.send(rows)
    parent.recv()
    parent.send(arm(family, build(family, whole=True), CALLS))


def start() -> list[Worker]:
    """Qwen-Image is the largest, so its turns come when the other processes have left the GPU."""
    peers = [partial(peer, granularity) for granularity in ("PerRow", "PerTensor")]
    arms = [partial(ours, "all"), partial(ours, "all,fp8_attention"), *peers]
    jobs: list[Any] = [(smaller, "flux"), *((arm, family) for family in ("flux", "wan", "qwen") for arm in arms)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, workers = multiprocessing.get_context("spawn"), []
    for arm, family in jobs:
        near, far = context.Pipe()
        workers.append(Worker(family, context.Process(target=work, args=(arm, family, far), daemon=True), near))
        workers[-1].process.start()
        far.close()
    return workers


def take_turns(workers: list[Worker], path: Path) -> None:
    """The file is written after each, so an arm that fails loses only those after it."""
    versions = {name: metadata.version(name) for name in ("torch", "triton", "diffusers", "torchao")}
    models: dict[str, dict[str, Row]] = {family: {} for family in MODELS}
    q = torch.empty(1, 24, 4608, 128, device="cuda", dtype=torch.bfloat16)
    attention = torch.nn.attention.SDPBackend(torch._fused_sdp_choice(q, q, q)).name  # what stock and the peer get
    about = {"device": torch.cuda.get_device_name(), "date": date.today().isoformat(), "versions": versions}
    for family, process, pipe in workers:
        pipe.send("your turn")
        models[family] |= (rows := pipe.recv())
        process.kill()
        process.join()
        print(family, {arm: row.get("ms") for arm, row in rows.items()}, flush=True)
        path.write_text(
            json.dumps({**about, "weights": "random", "attention": attention, "models": models}, indent=1) + "\n"
        )


def table(result: dict[str, Any]) -> str:
    lines = [
        "| One call, ms | Stock | Compiled peer | `all` | Against stock | Against the peer | With `fp8_attention` |"
    ]
    lines.append("|---" * 7 + "|")
    errors = []
    for family, rows in result["models"].items():
        best = min(rows["peer PerRow"], rows["peer PerTensor"], key=lambda row: row["ms"])
        arms = rows["stock"], best, rows["all"], rows["all,fp8_attention"]
        stock, rival, own, attention = (arm["ms"] for arm in arms)
        lines.append(
            f"| {MODELS[family]} | {stock:.1f} | {rival:.1f} | {own:.1f} | **{stock / own:.2f}×** | {rival / own:.2f}× "
            f"| {attention:.1f} ({stock / attention:.2f}×) |"
        )
        errors.append(f"| {MODELS[family]} | {' | '.join(format(arm['error'], '.1%') for arm in arms[1:])} |")
    lines += ["", "| Error against stock | Compiled peer | `all` | With `fp8_attention` |", "|---" * 4 + "|", *errors]
    flux, size = result["models"]["flux"], "{}x{}".format(*UNSEEN)
    unseen, lora = flux["unseen"], flux["lora"]
    facts = {
        f"A call at {size}, on the package made at 1024x1024": f"{unseen['ms']:.1f} ms, {unseen['compiles']} compiles",
        "The first call at that size": f"{unseen['warm_up_ms'][0]:.0f} ms",
        "The same call, compiled for exactly that size": f"{flux['exact']['ms']:.1f} ms",
        "A call with a LoRA of rank 16": f"{lora['ms']:.1f} ms, {lora['compiles']} compiles",
        "The first call after its weight is changed": f"{lora['warm_up_ms'][0] / 1e3:.1f} s",
        "Peak memory: stock, `all`, and `fp8,fusion` without the originals": ", ".join(
            f"{flux[arm]['peak_gb']:.1f} GB" for arm in ("stock", "all", "without originals")
        ),
    }
    lines += ["", "| FLUX.1 with `all` | |", "|---|---|", *(f"| {what} | {value} |" for what, value in facts.items())]
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    return "\n".join([*lines, "", f"{result['device']}, {result['date']}; {versions}."])


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    workers = start()
    for worker in workers:
        print(f"{worker.family}: compiled {', '.join(worker.pipe.recv())}", flush=True)
    take_turns(workers, RESULT)
    print(table(json.loads(RESULT.read_text())))


if __name__ == "__main__":
    main()
