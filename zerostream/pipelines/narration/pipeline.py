"""Speech that is more than one session, as pipelines."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from optim import Options
from zerostream.core.events import Delivery, Status
from zerostream.core.pipeline import Pipeline, Scope
from zerostream.core.receipt import Receipt
from zerostream.core.workload import Workload
from zerostream.pipelines.narration.mixing import Mixer, Stretcher, emptied, length, timeline
from zerostream.pipelines.narration.window import Lookahead
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import SAMPLE_RATE
from zerostream.workloads.speech.narration_request import NarrationRequest, PacedRequest, converted
from zerostream.workloads.speech.request import SpeechRequest

GPU_STREAMS, CPU_STREAMS = 128, 4
LISTED = 20
"""The most segments that a note names. The receipt's own fields have them all."""


@dataclass(frozen=True)
class Narration(Pipeline):
    """Emits a `Delivery` for each chunk of the finished recording, then the `Receipt`.

    With `kept` it is for a file, and emits only the lines that are missing: as they were spoken, with no pauses, each
    ended by a chunk of no steps.
    """

    workload: str
    request: NarrationRequest
    options: Options
    kept: Mapping[int, int] | None = None
    """The frames of each line that the caller already has."""
    streams: int | None = None

    def gpu_seconds(self, workload: Workload) -> float:
        """The longest line twice over, and all the frames at a quarter of what a full batch would gain.

        Speech takes about half of its cap. Random weights run to the cap, and then again.
        """
        request = self.request
        longest = request.take(max(range(len(request.segments)), key=lambda index: request.segments[index].cap))
        start = workload.gpu_seconds(replace(longest, max_steps=0), self.options)
        line = workload.gpu_seconds(longest, self.options) - start
        models = len({voice.model for voice in request.voices.values()})
        frames = min(request.max_steps, request.cap / 2) * (4 if workload.weights == "seeded" else 1)
        together = 1 if request.path == "single" else GPU_STREAMS / 4
        return start * models + line * (2 + frames / longest.max_steps / together)

    async def serve(self, scope: Scope) -> None:
        request = self.request
        speech: Any = scope.workloads[self.workload].serving(request)
        streams = self.streams or (GPU_STREAMS if torch.cuda.is_available() else CPU_STREAMS)
        window = Lookahead(scope, self.workload, request, self.options, streams, speech.config.talker.width, self.kept)
        mixer, steps, samples, status = Mixer(request.script, request.limit), 0, 0, None
        async with aclosing(window.events()) as events:
            async for event in events:
                if isinstance(event, Status):
                    await scope.emit(event)
                    continue
                for chunk in mixer.add(*event) if self.kept is None else event[:1]:
                    if chunk.status and chunk.status != status:
                        status = chunk.status
                        await scope.emit(Status(status, (chunk.segment - 1) / len(request.segments)))
                    steps, samples = steps + chunk.steps, samples + len(chunk.samples)
                    await scope.emit(Delivery(chunk, steps, window.elapsed_ms))
                if mixer.cut or scope.cancelled:
                    break
        receipt = self._receipt(await window.finish(), window, speech, steps, scope.cancelled)
        if self.kept is not None:
            samples = length(request.script, timeline(request.script, receipt.details["segment_frames"]))
        await scope.emit(_lasting(receipt, samples))

    def _receipt(self, total: Receipt, window: Lookahead, speech: Workload, steps: int, cancelled: bool) -> Receipt:
        run_ms = window.elapsed_ms
        request, kept, count = self.request, self.kept or {}, len(self.request.segments)
        earlier = [index for index, frames in kept.items() if frames >= request.segments[index].cap]
        runaways = sorted(index + 1 for index in window.runaways + earlier)
        reason, notes = "end_token", [*total.notes, *request.script.notes]
        if runaways:
            reason, which = "runaway_cap", ", ".join(map(str, runaways[:LISTED]))
            more = f" and {len(runaways) - LISTED} more" * (len(runaways) > LISTED)
            notes.append(f"No end token came in segment {which}{more} of {count}, so speech there stopped at the cap.")
        lengths = [frames for _, frames in sorted({**kept, **window.frames}.items())]
        if request.limit and sum(lengths) >= request.limit:
            reason, steps = "max_frames", min(steps, request.limit)
            lengths = lengths[: 1 + sum(end < request.limit for end in accumulate(lengths))]
            lengths[-1] = request.limit - sum(lengths[:-1])
            where = f", in segment {list(request.script.said)[len(lengths) - 1] + 1} of {count}" if count > 1 else ""
            notes.append(f"Speech stopped at the limit of {request.limit} frames{where}.")
        details = {
            "segments": len(request.script.said),
            "segment_frames": lengths,
            "kept_segments": len(kept),
            "retried_segments": sorted(index + 1 for index in window.retried),
            "runaway_segments": runaways,
        }
        return replace(
            total,
            seed=request.seed,
            notes=notes,
            run_ms=round(run_ms, 2),
            paused_ms=0.0,
            steps=steps,
            steps_per_second=round(steps / run_ms * 1e3, 3),
            stop_reason="cancelled" if cancelled else reason,
            peak_memory_mb=total.peak_memory_mb if count == 1 else None,
            details={**total.details, **speech.rates(steps, run_ms / 1e3), **details},
        )


@dataclass(frozen=True)
class Paced(Pipeline):
    """One session, whose chunks go through the tempo filter."""

    workload: str
    request: PacedRequest
    options: Options

    def gpu_seconds(self, workload: Workload) -> float:
        return workload.gpu_seconds(self.request, self.options)

    async def serve(self, scope: Scope) -> None:
        session = scope.start(self.workload, converted(self.request, SpeechRequest), self.options)
        stretcher, latest = Stretcher(self.request.speed), None

        async def pass_on() -> None:
            async for message in scope.messages():
                session.send(message)

        passing = asyncio.create_task(pass_on())
        try:
            async for event in session:
                if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                    latest = event
                    event = replace(event, chunk=stretcher.add(event.chunk, last=False))
                elif isinstance(event, Receipt) and latest and isinstance(latest.chunk, AudioChunk):
                    await scope.emit(replace(latest, chunk=stretcher.add(emptied(latest.chunk), last=True)))
                    event = _lasting(event, stretcher.samples)
                await scope.emit(event)
        finally:
            passing.cancel()


def _lasting(receipt: Receipt, samples: int) -> Receipt:
    """`audio_seconds` is of the recording, with its pauses and at its pace. The rates stay the model's own."""
    return replace(receipt, details={**receipt.details, "audio_seconds": round(samples / SAMPLE_RATE, 2)})
