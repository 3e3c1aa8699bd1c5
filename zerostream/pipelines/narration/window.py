"""A narration's lines as sessions: a bounded window of them is in flight, and their sound comes out in order."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from optim import Options
from zerostream.core.errors import RunError
from zerostream.core.events import Delivery, Status
from zerostream.core.handle import Handle
from zerostream.core.pipeline import Scope
from zerostream.core.receipt import Receipt
from zerostream.core.state import Priority
from zerostream.pipelines.narration.mixing import emptied
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.speech.narration_request import NarrationRequest, seed_from
from zerostream.workloads.speech.request import SpeechRequest
from zerostream.workloads.speech.text_feed import MIN_FRAMES

LIVE_SECONDS = 10
"""A listener gets the lines that start this early as they are made. By then the later ones are whole."""


@dataclass
class Take:
    index: int
    request: SpeechRequest
    hidden: bool = False
    """It is made only for other lines to continue."""
    may_retry: bool = True
    chunks: list[AudioChunk] = field(default_factory=list)
    given: int = 0
    """How many of them have come out."""
    receipt: Receipt | None = None
    handle: Handle = field(init=False)
    reading: asyncio.Task[None] = field(init=False)


class Lookahead:
    """A line comes out once it has ended, as one that runs away is tried again. For a listener, the first few come out
    as they are made instead, and have only one try.

    `kept` says that there is no listener, and gives the frames of the lines that need not be made.
    """

    def __init__(
        self,
        scope: Scope,
        workload: str,
        request: NarrationRequest,
        options: Options,
        streams: int,
        width: int,
        kept: Mapping[int, int] | None = None,
    ) -> None:
        self.request, self.streams, self.kept, script = request, streams, kept or {}, request.script
        self._scope, self._workload, self._options, self._width = scope, workload, options, width
        lengths = (line.seconds / script.speed * (index in script.said) for index, line in enumerate(script.lines))
        starts = accumulate(lengths, initial=0.0)
        self._due = [seconds if kept is None else math.inf for seconds in starts]
        """About when each line is played."""
        self._flight: deque[Take] = deque()
        self._waiting = deque(self._order())
        self._news = asyncio.Queue[Status | Exception | None]()
        self._reference: dict[str, Any] | None = None
        self._sounding, self._said, self._start = False, set[str](), time.perf_counter()
        self.frames = Counter[int]()
        """Of each line, as far as they have come out."""
        self.receipt: Receipt | None = None
        """Of all the sessions that have ended."""
        self.retried: list[int] = []
        self.runaways: list[int] = []

    async def events(self) -> AsyncGenerator[tuple[AudioChunk, bool] | Status, None]:
        """(chunk, whether it ends its line), and a `Status` now and then."""
        while not self._scope.cancelled and self._fill():
            if isinstance(news := await self._news.get(), Exception) and not self._scope.cancelled:
                raise news
            if isinstance(news, Status):
                yield news
            while self._flight:
                head = self._flight[0]
                ended = head.receipt is not None  # it may end while its chunks are being taken
                if not head.hidden and (ended or self._live(head.index)):
                    for given in self._give(head, ended):
                        yield given
                if not ended:
                    break
                self._flight.popleft()

    @property
    def elapsed_ms(self) -> float:
        """Less the set-up, which is known only once its session has ended."""
        return max((time.perf_counter() - self._start) * 1e3 - (self.receipt.setup_ms if self.receipt else 0), 1e-3)

    async def finish(self) -> Receipt:
        """Stop. The receipt takes in the line that was cut short or, if there was none to make, a single frame."""
        self._scope.close()
        for take in self._flight:
            take.reading.cancel()
        last = self._flight[0].handle if self._flight and not self._flight[0].receipt else None
        if not (last or self.receipt):
            last = self._scope.start(self._workload, replace(self.request.take(0), max_steps=1), self._options)
        if last:
            async for _ in last:
                pass
            assert last.receipt is not None
            self.receipt = _merged(self.receipt, last.receipt)
        assert self.receipt is not None
        return self.receipt

    def _order(self) -> Iterator[tuple[int, bool]]:
        request, anchor = self.request, self.request.anchor
        wanted = [index for index in request.script.said if index not in self.kept]
        replaced = anchor is not None and (anchor not in wanted or request.names[anchor] in request.retakes)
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
            self._flight.append(take := Take(index, line, hidden, not self._live(index)))
            self._begin(take)
            take.reading = asyncio.create_task(self._read(take))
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

    def _live(self, index: int) -> bool:
        return self._due[index] < LIVE_SECONDS

    def _begin(self, take: Take) -> None:
        priority = Priority.LIVE if self._live(take.index) else Priority.BACKGROUND
        deadline = self._start + self._due[take.index]
        take.handle = self._scope.start(self._workload, take.request, self._options, priority, deadline)

    async def _read(self, take: Take) -> None:
        try:
            while not take.receipt:
                event = await anext(take.handle, None)
                if isinstance(event, Delivery):
                    assert isinstance(event.chunk, AudioChunk)
                    take.chunks.append(event.chunk)
                    if self._live(take.index) or not self._sounding:
                        self._sounding = True
                        self._news.put_nowait(None)
                elif isinstance(event, Status):
                    if event.message not in self._said:
                        self._said.add(event.message)
                        self._news.put_nowait(event)
                elif isinstance(event, Receipt) and event.stop_reason != "cancelled":
                    self._end(take, event)
                else:
                    raise RunError(f"Segment {take.index + 1} was stopped before it ended.")
            self._news.put_nowait(None)
        except Exception as error:
            self._news.put_nowait(error)

    def _end(self, take: Take, receipt: Receipt) -> None:
        self.receipt = _merged(self.receipt, receipt)
        ran_away = receipt.stop_reason == "runaway_cap"
        if ran_away and take.may_retry:
            self.retried += [] if take.hidden else [take.index]
            take.request = replace(take.request, seed=seed_from(take.request.seed, "again"))
            take.chunks, take.may_retry = [], False
            return self._begin(take)
        take.receipt = receipt
        if ran_away and not take.hidden:
            self.runaways.append(take.index)
        if take.index == self.request.anchor and self._reference is None:
            # A voice whose embedding is zero adds nothing to the prompt but its frames.
            codes, (segment,) = np.concatenate([chunk.codes for chunk in take.chunks]), take.request.segments
            voice = Voice(np.zeros(self._width, np.float32), receipt.weights, segment.text, codes)
            self._reference = {"voice": voice, "transcript": segment.tokens}

    def _give(self, take: Take, ended: bool) -> Iterator[tuple[AudioChunk, bool]]:
        count, number = len(self.request.segments), take.index + 1
        labels: dict[str, Any] = {"segment": number, "words": take.request.segments[0].text, "cut": False}
        labels["status"] = f"Speaking segment {number} of {count}…" if count > 1 else None
        fresh, take.given = take.chunks[take.given :], len(take.chunks)
        for chunk in fresh:
            self.frames[take.index] += chunk.steps
            yield replace(chunk, **labels), False
        if ended:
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
