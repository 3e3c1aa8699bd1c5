"""Continuous batching: sessions join and leave a shared step at any time, and none affects another's result.

A step feeds the decoder one row for each stream under way, with as much of the waiting prompts as fits, and then draws
for every stream whose input is all in. The host describes it in one array of numbers, and calls torch for no session.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from optim import Decoder, Graphed, Options, Sampling, Tally
from optim.batching.buckets import BUCKETS, WIDTH, bucket
from optim.batching.decoder import BatchedDecoder
from optim.batching.plan import upload_plan
from optim.kernels.batched import DRAW
from optim.measure import tally
from zerostream.core.engine import Session
from zerostream.core.errors import Overloaded
from zerostream.core.events import Ending, Event, Step

SLOTS = 1024
FIRST_ROOM = 384
"""Positions set aside after a prompt. A stream that outgrows its cache gets one of twice the size."""
MEMORY_SHARE = 0.8
"""Of the GPU's spare memory, what new streams may take. The rest is for those that grow, and for the steps."""
STEP_FUNCTIONS = ("feed", "draw", "predict")
"""The graphs of a step, whose launches a comparison counts."""
STEP = Step()


class BatchedSession(Session):
    """Its events gather in `events`, which its batch hands over whenever the session is stepped."""

    batch: Batch[Any]
    width = WIDTH

    def __init__(self, batch: Batch[Any], request: Any, options: Options) -> None:
        super().__init__(request, options)
        self.batch, self.slot, self.events = batch, SLOTS, list[Event]()
        self.ended = False
        self.prompt: np.ndarray | None = None
        """The rows [2, T] that are still to be fed, as the arguments of `embed`."""
        self.cache: Tensor | None = None
        self.seen: Tensor | None = None
        self.forced: Tensor | None = None
        self.traced: list[tuple[Tensor, ...]] | None = None
        """Set to a list, it gets each step's choices and logits."""
        self._counted = batch.counts.copy()

    def end(self, event: Ending | Exception) -> None:
        if not self.ended:
            self.ended = True
            self.events.append(event)

    def apart(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Do a part of the step that is this session's alone. A failure ends it, gives None, and spares its batch."""
        try:
            return work(*arguments)
        except Exception as error:
            self.end(error)
            return None

    def account(self) -> None:
        """Enter in its tally what the batch has run since the session joined."""
        self.tally.counts.update(self.batch.counts - self._counted)
        self.tally.used |= self.batch.used
        self._counted = self.batch.counts.copy()


S = TypeVar("S", bound=BatchedSession)


class Batch(ABC, Generic[S]):
    """The sessions of one model under one set of switches. The arrays have an entry for each slot, and one to pad."""

    samplers: ClassVar[int] = 1
    own_bytes = 0
    """What a session holds on the device, besides its cache."""

    def __init__(self, decoder: Decoder, capacity: int, options: Options) -> None:
        self.options, self.device, self.capacity = options, decoder.norm.weight.device, capacity
        self.decoder = BatchedDecoder(decoder, capacity, fused=options.fusion)
        self.hidden = self.decoder.cos.new_zeros(BUCKETS[-1], decoder.config.width)
        self.caches, self.positions, self.rooms, self.text_ids = np.zeros((4, SLOTS + 1), np.int64)
        self.draws = np.zeros((self.samplers, SLOTS + 1), DRAW)
        self.draws["slot"] = np.arange(SLOTS + 1)
        self.free = list(reversed(range(SLOTS)))
        self.counts, self.used = Counter[str](), set[tally.Cost]()
        self.feeding, self.drawing = self.graphed(self.feed), self.graphed(self.draw)
        self._position_bytes = self.decoder.new_cache(1).nbytes // self.decoder.page.positions
        self._allowed, self._measured = 0.0, -np.inf

    @abstractmethod
    def embed(self, text_ids: Tensor, sources: Tensor) -> Tensor:
        """The decoder's input. After a prompt, a row has its slot's entry of `text_ids`, and the slot as its source."""

    @abstractmethod
    def draw(self, draws: Tensor, traced: bool) -> tuple[Tensor, ...]:
        """From the rows of `hidden` that `draws` [samplers, streams, 8] name: tokens and, if `traced`, logits."""

    @abstractmethod
    def advance(self, sessions: Sequence[S]) -> None:
        """Take a step with `launch`, and give the sessions their events."""

    def feed(self, rows: Tensor) -> None:
        caches, positions, text_ids, sources = rows
        self.hidden[: len(caches)] = self.decoder(self.embed(text_ids, sources), caches, positions)

    def graphed(self, step: Callable[..., Any], switch: str = "steady_graph") -> Callable[..., Any]:
        return Graphed(step, switch, limit=2 * len(BUCKETS), one_pool=True).under(self.options)

    def join(self, session: S, positions: int) -> None:
        """Give it a slot and a cache. Raises `Overloaded` if there is no room until another has left."""
        needed = (SLOTS + 1 - len(self.free)) * self.own_bytes + (self.rooms.sum() + positions) * self._position_bytes
        if not self.free or (len(self.free) < SLOTS and needed > self.allowed_bytes()):
            raise Overloaded("The server is busy: the GPU's memory is taken by other streams. Try again shortly.")
        cache = self.decoder.new_cache(positions)
        session.slot = self.free.pop()
        self._keep(session, cache)

    def leave(self, session: S) -> None:
        """Work that is queued for it comes before any for the next owner of its slot or its memory."""
        if session.slot != SLOTS:
            self.rooms[session.slot] = 0
            self.free.append(session.slot)
        session.slot, session.ended, session.cache, session.seen = SLOTS, True, None, None

    def allowed_bytes(self) -> float:
        if self.device.type != "cuda":
            return np.inf
        if (now := time.monotonic()) > self._measured + 1:  # asking takes too long to do for every session
            spare = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            held = (SLOTS - len(self.free)) * self.own_bytes + self.rooms.sum() * self._position_bytes
            self._allowed, self._measured = MEMORY_SHARE * (spare + held), now
        return self._allowed

    def start(self, session: S, prompt: np.ndarray, seed: int, sampling: Sequence[Sampling]) -> None:
        """Begin a sequence in its slot. Its `seen` must be ready."""
        self._grow(session, prompt.shape[1] + 1)
        session.prompt, self.positions[session.slot] = prompt, 0
        draws = self.draws[:, session.slot]
        draws["settings"] = [(s.temperature, min(s.top_k, 2**24), s.top_p, s.repetition_penalty) for s in sampling]
        draws["key"], draws["step"], draws["bias"], draws["forced"] = seed, 0, 0, 0
        draws["seen"] = 0 if session.seen is None else session.seen.data_ptr()

    def step(self, sessions: Sequence[S]) -> list[list[Event]]:
        first = sessions[0].tally
        with Tally(on_setup=first.on_setup, launches=first.launches).active() as shared:
            self.advance(sessions)
        self.counts.update(shared.counts)
        self.used |= shared.used
        first.short_of_memory |= shared.short_of_memory
        first.paid += shared.paid  # to one alone, so that receipts can be added up
        happened = []
        for session in sessions:
            if shared.skipped:
                session.tally.skipped |= shared.skipped
            if session.ended:
                session.account()
            happened.append(session.events)
            session.events = []
        return happened

    def launch(self, ready: Sequence[S]) -> tuple[list[S], Tensor, tuple[Tensor, ...]] | None:
        """Queue a step for `ready`. Gives those that it draws for, their `draws`, and the result, if there are any."""
        drawn = [session for session in ready if session.prompt is None]
        slots = np.array([session.slot for session in drawn], np.int64)
        if (full := np.flatnonzero(self.positions[slots] == self.rooms[slots])).size:
            for index in full:
                drawn[index].apart(self._grow, drawn[index], min(self.capacity, 2 * int(self.rooms[slots[index]])))
            return self.launch([session for session in ready if not session.ended])
        parts = [np.stack((self.caches[slots], self.positions[slots], self.text_ids[slots], slots))]
        self.positions[slots] += 1
        count, last_rows = len(drawn), list(range(len(drawn)))
        for session in [session for session in ready if session.prompt is not None]:
            if count < BUCKETS[-1]:
                parts.append(self.take_prompt(session, count))
                count += parts[-1].shape[1]
                if session.prompt is None:
                    drawn.append(session)
                    last_rows.append(count - 1)
        if not count:
            return None
        rows, draws = self._plan(parts, bucket(count, self.device), drawn, last_rows, bucket(len(drawn), self.device))
        self.feeding(rows)
        return (drawn, draws, self.drawing(draws, drawn[0].traced is not None)) if drawn else None

    def take_prompt(self, session: S, row: int) -> np.ndarray:
        """As much of its prompt as fits from `row` on, as rows of the step."""
        assert session.prompt is not None
        piece, rest = session.prompt[:, : BUCKETS[-1] - row], session.prompt[:, BUCKETS[-1] - row :]
        part, start = np.empty((4, piece.shape[1]), np.int64), self.positions[session.slot]
        part[0], part[1], part[2:] = self.caches[session.slot], np.arange(start, start + piece.shape[1]), piece
        self.positions[session.slot] += piece.shape[1]
        session.prompt = rest if rest.size else None
        return part

    def warm(self) -> Iterator[Tensor]:
        """Run each bucket on padding, the largest first so that the rest fit in its memory. Yields each `draws`."""
        for size in reversed(BUCKETS if self.device.type == "cuda" else ()):
            rows, draws = self._plan([], size, [], [], min(size, WIDTH))
            self.feeding(rows)
            self.drawing(draws, False)
            yield draws

    def _plan(
        self, parts: list[np.ndarray], rows: int, drawn: list[S], last_rows: list[int], streams: int
    ) -> tuple[Tensor, Tensor]:
        slots = np.array([session.slot for session in drawn] + [SLOTS] * (streams - len(drawn)), np.int64)
        draws = self.draws.take(slots, axis=1)
        draws["row"][:, : len(drawn)] = last_rows
        self.draws["step"][:, slots] += 1
        if drawn and (forced := drawn[0].forced) is not None:  # a traced session is stepped alone
            draws["forced"][:, 0] = forced[len(drawn[0].traced or ())].data_ptr()
        return upload_plan(parts, rows, draws, self.device)

    def _grow(self, session: S, positions: int) -> None:
        if positions > self.rooms[session.slot] and (old := session.cache) is not None:
            cache = self.decoder.new_cache(positions)
            cache[: len(old)] = old
            self._keep(session, cache)

    def _keep(self, session: S, cache: Tensor) -> None:
        session.cache, self.caches[session.slot] = cache, cache.data_ptr()
        self.rooms[session.slot] = len(cache) * self.decoder.page.positions
