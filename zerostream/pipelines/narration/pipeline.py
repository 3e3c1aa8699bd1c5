"""Speech that is more than one session, as jobs that the service conducts. Each is one GPU call."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from optim import Options
from zerostream.core.events import Delivery, Status, Step
from zerostream.core.receipt import Receipt
from zerostream.core.workload import Workload
from zerostream.pipelines.narration.mixing import Mixer, Stretcher, emptied
from zerostream.pipelines.narration.window import PATIENCE, Lookahead
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.narration_request import NarrationRequest, PacedRequest, converted
from zerostream.workloads.speech.request import SpeechRequest

GPU_STREAMS, CPU_STREAMS = 128, 4
LIVE_SECONDS = 10
"""A listener gets the lines that start this early as they are made. By then the later ones are whole."""
LISTED = 20
"""The most segments that a note names. The receipt's own fields have them all."""


@dataclass(frozen=True)
class Narration:
    """Yields a `Delivery` for each chunk of the finished recording, then the `Receipt`.

    With `kept` it is for a file, and yields only the lines that are missing: as they were spoken, with no pauses, each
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

    def conduct(self, service: Any, handle: Any) -> Generator[Any, None, None]:
        request = self.request
        speech = service.workloads[self.workload].serving(request)
        starts = accumulate((line.seconds / request.script.speed for line in request.script.lines), initial=0.0)
        window = Lookahead(
            request,
            lambda line: service.submit(self.workload, line, self.options),
            self.streams or (GPU_STREAMS if torch.cuda.is_available() else CPU_STREAMS),
            speech.config.talker.width,
            sum(seconds < LIVE_SECONDS for seconds in starts) if self.kept is None else 0,
            self.kept,
        )
        mixer, steps, status = Mixer(request.script, request.limit), 0, None
        with closing(window):
            for event in window:
                if isinstance(event, Status | Step):
                    yield event
                else:
                    for chunk in mixer.add(*event) if self.kept is None else event[:1]:
                        if chunk.status and chunk.status != status:
                            status = chunk.status
                            yield Status(status, (chunk.segment - 1) / len(request.segments))
                        steps += chunk.steps
                        yield Delivery(chunk, steps, window.elapsed_ms)
                if mixer.cut or handle.cancelled:
                    break
            yield self._receipt(window, speech, steps, handle.cancelled)

    def _receipt(self, window: Lookahead, speech: Workload, steps: int, cancelled: bool) -> Receipt:
        total, run_ms = window.finish(), window.elapsed_ms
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
            where = f", in segment {len(lengths)} of {count}" if count > 1 else ""
            notes.append(f"Speech stopped at the limit of {request.limit} frames{where}.")
        details = {
            "segments": count,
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
class Paced:
    """One session, whose chunks go through the tempo filter."""

    workload: str
    request: PacedRequest
    options: Options

    def gpu_seconds(self, workload: Workload) -> float:
        return workload.gpu_seconds(self.request, self.options)

    def conduct(self, service: Any, handle: Any) -> Iterator[Any]:
        plain = converted(self.request, SpeechRequest)
        pace, latest = Stretcher(self.request.speed), None
        with service.submit(self.workload, plain, self.options) as session:
            while (event := session.get(PATIENCE)) is not None:
                while handle.inbox:
                    session.send(handle.inbox.popleft())
                if handle.cancelled:
                    session.cancel()
                if isinstance(event, Delivery) and isinstance(event.chunk, AudioChunk):
                    latest = event
                    event = replace(event, chunk=pace.add(event.chunk, last=False))
                elif isinstance(event, Receipt) and latest and isinstance(latest.chunk, AudioChunk):
                    yield replace(latest, chunk=pace.add(emptied(latest.chunk), last=True))
                yield event
