"""Overlapping requests of every kind, some of which go wrong. No result may be wrong, and memory must stay level.

    python -m benchmarks.soak [--requests 10000] [--model seeded-tiny]

Among them are cancellations, readers who stop reading, text streamed in, bad input, and injected memory errors,
each of which evicts models. Every finished result must equal its solo run, and every cancelled one must begin it.
"""

from __future__ import annotations

import argparse
import gc
import json
import random
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import torch

from optim import Options, hardware
from zerostream import Overloaded, RequestError, RunError
from zerostream.core.events import Delivery
from zerostream.core.handle import Handle
from zerostream.serving.runner import Placement, Runner
from zerostream.serving.service import Service
from zerostream.workloads.speech import Speech
from zerostream.workloads.text import Text
from zerostream.workloads.video import Video

RESULTS = Path(__file__).parent / "results" / "soak.json"
ERRORS = (torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED"))
BAD: list[dict[str, Any]] = [{"seed": -1}, {"seed": "one"}, {"colour": "red"}]
FATES = {"read": 70, "cancel": 12, "stall": 10, "bad": 8}
STALLED = 4
"""Readers who have stopped, at any time."""


@dataclass(frozen=True)
class Case:
    workload: str
    parameters: dict[str, Any]
    options: Options

    def submit(self, service: Service, in_pieces: bool = False) -> Handle:
        pieces = {"text": list(self.parameters["text"])} if in_pieces and self.parameters.get("stream_text") else {}
        return service.submit(self.workload, {**self.parameters, **pieces}, self.options)


def cases(sets: list[Options], paths: list[str]) -> list[Case]:
    speech = [
        {"text": "Hello.", "max_frames": 2},
        {"text": "Something longer.", "max_frames": 4, "speaker": "ryan"},
        {"text": "Streamed in, a letter at a time.", "max_frames": 3, "stream_text": True},
    ]
    text = [{"prompt": "Hi " * count, "max_tokens": 3 * count} for count in (1, 2, 3, 5)]
    asked = [("speech", {**each, "path": path}) for each in speech for path in paths]
    asked += [("text", {**each, "path": path}) for each in text for path in paths]
    asked += [("video", {"prompt": "A river.", "blocks": 2})]
    return [Case(name, {**each, "seed": seed}, use) for seed, (name, each) in enumerate(asked) for use in sets]


def output(handle: Handle) -> list[object]:
    chunks: list[Any] = [event.chunk for event in handle if isinstance(event, Delivery)]
    return [c.samples.tobytes() if hasattr(c, "samples") else getattr(c, "text", None) or c for c in chunks]


def held_bytes() -> int:
    gc.collect()
    if torch.cuda.is_available():
        return torch.cuda.memory_allocated()
    tensors = (held.untyped_storage() for held in gc.get_objects() if type(held) in (torch.Tensor, torch.nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in tensors}.values())


@contextmanager
def memory_errors(chance: random.Random, every: int, counts: Counter[str]) -> Iterator[None]:
    """About one step in `every` fails after its work is done, so its sessions are left in an unknown state."""
    step = Runner.step

    def failing(runner: Runner, runs: Any) -> Any:
        events = step(runner, runs)
        if not chance.randrange(every):
            counts["memory errors injected"] += 1
            error = chance.choice(ERRORS)
            raise type(error)(*error.args)
        return events

    Runner.step = failing  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Runner.step = step  # type: ignore[method-assign]


def soak(requests: int, model: str, sets: list[Options], paths: list[str], error_every: int) -> dict[str, Any]:
    service = Service({"speech": Speech(model), "text": Text(model), "video": Video("seeded-tiny")}, slots=8, queue=4)
    chance, counts, mix = random.Random(0), Counter(wrong=0), cases(sets, paths)
    faults: list[str] = []
    expected = [output(case.submit(service)) for case in mix]

    def settled_bytes() -> int:
        """With everything loaded again, and every slot of video's filled."""
        for case in mix:
            for handle in [case.submit(service) for _ in range(4 if case.workload == "video" else 1)]:
                output(handle)
        return held_bytes()

    def fault(case: Case, what: object) -> None:
        counts["wrong"] += 1
        faults.append(f"{case.workload} {case.parameters} under {case.options}: {what}")
        print(faults[-1], file=sys.stderr, flush=True)

    def check(index: int, handle: Handle) -> None:
        try:
            found = output(handle)
        except RunError as error:
            counts["refused for memory"] += (full := "too little free memory" in str(error))
            return None if full else fault(mix[index], error)
        cut = handle.receipt is not None and handle.receipt.stop_reason == "cancelled"
        wanted = expected[index][: len(found)] if cut else expected[index]
        if found == wanted:
            counts["cancelled" if cut else "equal to solo"] += 1
        else:
            same = [one == other for one, other in zip(found, wanted, strict=False)]
            fault(mix[index], f"{len(found)} chunks of {len(wanted)}, equal: {same}; {handle.receipt}")

    levels, start = [settled_bytes()], time.perf_counter()
    for _ in range(2):
        reading, stalled = deque[tuple[int, Handle]](), deque[tuple[int, Handle]]()
        with memory_errors(random.Random(chance.random()), error_every, counts):
            for _ in range(requests // 2):
                index, (fate,) = chance.randrange(len(mix)), chance.choices(list(FATES), list(FATES.values()))
                case = mix[index]
                if fate == "bad":
                    case = Case(case.workload, {**case.parameters, **chance.choice(BAD)}, case.options)
                try:
                    handle = case.submit(service, in_pieces=chance.random() < 0.5)
                except (RequestError, Overloaded) as refusal:
                    if isinstance(refusal, Overloaded) or fate == "bad":
                        counts["overloaded" if isinstance(refusal, Overloaded) else "bad input"] += 1
                    else:
                        fault(case, refusal)
                    continue
                if fate == "bad":
                    fault(case, "it was not refused")
                if fate == "stall":
                    handle.read_ahead = 1
                (stalled if fate == "stall" else reading).append((index, handle))
                if fate == "cancel" and reading:
                    chance.choice(reading)[1].cancel()
                for waiting, most in ((reading, 16), (stalled, STALLED)):
                    if len(waiting) > most:
                        check(*waiting.popleft())
            for each in (*reading, *stalled):
                check(*each)
        levels.append(settled_bytes())
    return {
        "device": hardware.device_name(Placement.choose(None).device),
        "date": date.today().isoformat(),
        "model": model,
        "requests": requests,
        "seconds": round(time.perf_counter() - start, 1),
        "outcomes": dict(sorted(counts.items())),
        "held_bytes": dict(zip(("start", "middle", "end"), levels, strict=True)),
        "faults": faults,
        "left_running": service.running,
    }


def usual_sets() -> list[Options]:
    graphs = ",steady_graph,predictor_graph" if torch.cuda.is_available() else ""
    return [Options.parse(names + graphs) for names in ("fusion", "fp8,fusion" if graphs else "")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--model", default="seeded-tiny", help="for speech and text; video is always the tiny one")
    parser.add_argument("--paths", nargs="+", default=["single", "batched"])
    parser.add_argument("--error-every", type=int, default=2000, metavar="STEPS")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    result = soak(args.requests, args.model, usual_sets(), args.paths, args.error_every)
    print(json.dumps(result))
    args.out.write_text(json.dumps(result, indent=1) + "\n")
    held = result["held_bytes"]
    return int(bool(result["outcomes"]["wrong"] or result["left_running"] or held["end"] > 1.01 * held["start"]))


if __name__ == "__main__":
    raise SystemExit(main())
