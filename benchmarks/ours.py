"""zerostream with every switch on, through its worker, as the app runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmarks.work import BLOCKS, FILLING_BLOCKS, FRAMES, PROMPT_TOKENS, SCENE, SENTENCE, TOKENS, Measure, Row, timed
from optim import DecoderConfig, Options
from zerostream.compare.jobs import applicable
from zerostream.core.events import Delivery
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.serving.jobs import StreamJob
from zerostream.serving.service import Service
from zerostream.workloads.registry import WORKLOADS
from zerostream.workloads.speech import Speech
from zerostream.workloads.text import Text

RUNS = 5


class Contender:
    def __init__(self, workload: Workload, ask: Callable[[], Request]) -> None:
        self.workload, self.ask, self.worker = workload, ask, Service({workload.name: workload})

    def deliveries(self, steps: int) -> Iterator[Delivery]:
        request = replace(self.ask(), max_steps=steps, fixed_length=True)
        options = applicable(Options.parse("all"), self.workload)
        for event in self.worker.run(StreamJob(self.workload.name, request, options)):
            if isinstance(event, Delivery):
                yield event
        if event.skipped:
            raise SystemExit(f"Not every switch engaged: {event.skipped}")

    def row(self, steps: int, per_step: float, runs: int = RUNS, skip: int = 0) -> Row:
        figures = timed(lambda: (event.chunk.steps * per_step for event in self.deliveries(steps)), runs, skip)
        return {"engine": "zerostream", "weights": self.workload.weights, **figures}


def speech(model: str) -> Measure:
    workload = Speech(model)
    contender = Contender(workload, lambda: workload.request(SENTENCE, "aiden", "english", seed=0))
    list(contender.deliveries(FRAMES))
    talker, predictor = workload.config.talker, workload.config.predictor
    heads = 2 * (workload.config.talker_vocabulary * talker.width + 15 * 2048 * predictor.width)
    bytes_a_second = (_parameters(talker) + 15 * _parameters(predictor) + heads) / 0.08

    def measure() -> list[Row]:
        row = contender.row(FRAMES, 0.08)
        long = list(contender.deliveries(2100))
        by_context = {str(cached): round(_rate_around(long, cached) * 0.08, 2) for cached in (200, 2000)}
        return [{**row, "rate_by_cached_positions": by_context, "work": {"bytes": bytes_a_second}}]

    return measure


def text(model: str) -> Measure:
    workload = Text(model)
    contender = Contender(workload, lambda: workload.request(" word" * PROMPT_TOKENS, seed=0))
    list(contender.deliveries(TOKENS))
    decoder = workload.config.decoder
    work = {"bytes": _parameters(decoder) + 2 * workload.config.vocabulary * decoder.width}
    return lambda: [{**contender.row(TOKENS, 1), "work": work}]


def video(model: str) -> Measure:
    workload = type(WORKLOADS["video"]).create(model)
    contender = Contender(workload, lambda: workload.request(SCENE, seed=0))
    list(contender.deliveries(BLOCKS))
    # Five passes make 12 frames. A pass is 16.6 TFLOP of attention, in BF16, and 11.7 of linears, in FP8.
    work = {"bf16_flops": 5 * 16.6e12 / 12, "fp8_flops": 5 * 11.7e12 / 12}
    return lambda: [{**contender.row(BLOCKS, 12, runs=2, skip=FILLING_BLOCKS), "work": work}]


def _parameters(config: DecoderConfig) -> int:
    """In the layers' linears, where FP8 makes each one byte."""
    attention = 2 * (config.heads + config.kv_heads) * config.head_dim
    return config.layers * config.width * (attention + 3 * config.mlp_width)


def _rate_around(deliveries: list[Delivery], position: int) -> float:
    """Frames a second while the cache, with its prompt of about 32 rows, is within 64 of `position`."""
    first, *_, last = (event for event in deliveries if abs(event.steps + 32 - position) <= 64)
    return (last.steps - first.steps) / (last.elapsed_ms - first.elapsed_ms) * 1e3
