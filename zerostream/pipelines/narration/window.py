"""A narration's lines as sessions: a bounded window of them is in flight, and their sound comes out in order."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from zerostream.core.errors import RunError
from zerostream.core.events import Delivery, Status, Step
from zerostream.core.receipt import Receipt
from zerostream.pipelines.narration.mixing import emptied
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.speech.narration_request import NarrationRequest, seed_from
from zerostream.workloads.speech.request import SpeechRequest
from zerostream.workloads.speech.text_feed import MIN_FRAMES

PATIENCE = 0.02
"""Seconds to wait for the line that is due, before looking at the others."""


@dataclass
class Take:
    index: int
    request: SpeechRequest
    handle: Any
    hidden: bool = False
    """It is made only for other lines to continue."""
    may_retry: bool = True
    chunks: list[AudioChunk] = field(default_factory=list)
    given: int = 0
    """How many of them have come out."""
    receipt: Receipt | None = None


class Lookahead:
    """Iterating gives (chunk, whether it ends its line), and `Status` and `Step` events in between.

    A line comes out once it has ended, as one that runs away is tried again. The `live` ones come out as they are
    made instead, and have only one try. Those in `kept`, which gives their frames, are not made.
    """

    def __init__(
        self,
        request: NarrationRequest,
        submit: Callable[[SpeechRequest], Any],
        streams: int,
        width: int,
        live: int = 0,
        kept: Mapping[int, int] | None = None,
    ) -> None:
        self.request, self.streams, self.live, self.kept = request, streams, live, kept or {}
        self._submit, self._width = submit, width
        self._flight: deque[Take] = deque()
        self._waiting = deque(self._order())
        self._reference: dict[str, Any] | None = None
        self._sounding, self._said, self._start = False, set[str](), time.perf_counter()
        self.frames = Counter[int]()
        """Of each line, as far as they have come out."""
        self.receipt: Receipt | None = None
        """Of all the sessions that have ended."""
        self.retried: list[int] = []
        self.runaways: list[int] = []

    def __iter__(self) -> Iterator[tuple[AudioChunk, bool] | Status | Step]:
        while self._fill():
            head = self._flight[0]
            for take in self._flight:
                yield from self._read(take, PATIENCE if take is head else 0)
            while self._flight:
                head = self._flight[0]
                if not head.hidden and (head.receipt or head.index < self.live):
                    yield from self._give(head)
                if not head.receipt:
                    break
                self._flight.popleft()
            yield Step()

    @property
    def elapsed_ms(self) -> float:
        """Less the set-up, which is known only once its session has ended."""
        return max((time.perf_counter() - self._start) * 1e3 - (self.receipt.setup_ms if self.receipt else 0), 1e-3)

    def close(self) -> None:
        for take in self._flight:
            take.handle.cancel()

    def finish(self) -> Receipt:
        """Stop. The receipt takes in the line that was cut short or, if there was none to make, a single frame."""
        self.close()
        last = self._flight[0].handle if self._flight else ()
        if not (self._flight or self.receipt):
            last = self._submit(replace(self.request.take(0), max_steps=1))
        for event in last:
            if isinstance(event, Receipt):
                self.receipt = _merged(self.receipt, event)
        assert self.receipt is not None
        return self.receipt

    def _order(self) -> Iterator[tuple[int, bool]]:
        request, anchor = self.request, self.request.anchor
        wanted = [index for index in range(len(request.segments)) if index not in self.kept]
        replaced = anchor is not None and (anchor in self.kept or request.names[anchor] in request.retakes)
        if anchor is not None and replaced and any(request.script.lines[index].speaker is None for index in wanted):
            yield anchor, True
        yield from ((index, False) for index in wanted)

    def _fill(self) -> bool:
        """Start what there is room for. Lines that have ended wait behind a long one, up to half as many again."""
        request, running = self.request, sum(take.receipt is None for take in self._flight)
        room = min(self.streams - running, self.streams * 3 // 2 - len(self._flight))
        while self._waiting and room > 0 and (self._sounding or not self._flight):  # the first has the GPU to itself
            index, hidden = self._waiting[0]
            if not hidden and self._past_limit(index):
                break
            line = request.take(index, original=hidden)
            if request.anchor is not None and request.script.lines[index].speaker is None:
                if self._reference is not None:
                    line = replace(line, **self._reference)
                elif any(take.index == request.anchor for take in self._flight):
                    break
            self._flight.append(Take(index, line, self._submit(line), hidden, index >= self.live))
            self._waiting.popleft()
            room -= 1
        return bool(self._flight)

    def _past_limit(self, index: int) -> bool:
        """Whether the lines before this one reach the frame limit, or are likely to."""
        if self.request.limit is None:
            return False
        kept = sum(frames for other, frames in self.kept.items() if other < index)
        coming = sum(take.request.cap // 2 for take in self._flight)
        return self.frames.total() + kept + coming >= self.request.limit

    def _read(self, take: Take, patience: float) -> Iterator[Status]:
        while not take.receipt and not isinstance(event := take.handle.get(patience), Step):
            patience = 0
            if isinstance(event, Delivery):
                assert isinstance(event.chunk, AudioChunk)
                take.chunks.append(event.chunk)
                self._sounding = True
            elif isinstance(event, Status):
                if event.message not in self._said:
                    self._said.add(event.message)
                    yield event
            elif isinstance(event, Receipt) and event.stop_reason != "cancelled":
                self._end(take, event)
            else:
                raise RunError(f"Segment {take.index + 1} was stopped before it ended.")

    def _end(self, take: Take, receipt: Receipt) -> None:
        self.receipt = _merged(self.receipt, receipt)
        ran_away = receipt.stop_reason == "runaway_cap"
        if ran_away and take.may_retry:
            self.retried += [] if take.hidden else [take.index]
            take.request = replace(take.request, seed=seed_from(take.request.seed, "again"))
            take.handle, take.chunks, take.may_retry = self._submit(take.request), [], False
            return
        take.receipt = receipt
        if ran_away and not take.hidden:
            self.runaways.append(take.index)
        if take.index == self.request.anchor and self._reference is None:
            # A voice whose embedding is zero adds nothing to the prompt but its frames.
            codes, (segment,) = np.concatenate([chunk.codes for chunk in take.chunks]), take.request.segments
            voice = Voice(np.zeros(self._width, np.float32), receipt.weights, segment.text, codes)
            self._reference = {"voice": voice, "transcript": segment.tokens}

    def _give(self, take: Take) -> Iterator[tuple[AudioChunk, bool]]:
        count, number = len(self.request.segments), take.index + 1
        labels: dict[str, Any] = {"segment": number, "words": take.request.segments[0].text, "cut": False}
        labels["status"] = f"Speaking segment {number} of {count}…" if count > 1 else None
        fresh, take.given = take.chunks[take.given :], len(take.chunks)
        for chunk in fresh:
            self.frames[take.index] += chunk.steps
            yield replace(chunk, **labels), False
        if take.receipt:
            yield replace(emptied(take.chunks[-1]), **labels), True


def _merged(total: Receipt | None, one: Receipt) -> Receipt:
    """A switch has engaged only if it did in every session that came far enough to use it."""
    notes = one.notes[: -1 if one.stop_reason in ("runaway_cap", "max_frames") else None]  # the last is of its ending
    if total is None:
        return replace(one, notes=notes)
    skipped = {**one.skipped, **total.skipped} if one.steps > MIN_FRAMES else total.skipped
    return replace(
        total,
        model=", ".join(dict.fromkeys([*total.model.split(", "), *one.model.split(", ")])),
        weights="seeded" if "seeded" in (total.weights, one.weights) else "trained",
        engaged=[name for name in total.engaged if name not in skipped],
        skipped=skipped,
        counters=dict(Counter(total.counters) + Counter(one.counters)),
        notes=list(dict.fromkeys([*total.notes, *notes])),
        setup_ms=round(total.setup_ms + one.setup_ms, 2),
        setup={kind: round(ms, 2) for kind, ms in (Counter(total.setup) + Counter(one.setup)).items()},
    )
