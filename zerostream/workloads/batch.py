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
from torch import Tensor

from optim import Decoder, Graphed, Options, Sampling, Tally
from optim.batching.buckets import BUCKETS, WIDTH, bucket
from optim.batching.decoder import BatchedDecoder
from optim.batching.plan import Plan, Shape
from optim.batching.tables import PageTables
from optim.kernels.batched import DRAW, PAGE
from optim.measure import tally
from zerostream.core.engine import Session
from zerostream.core.errors import Overloaded
from zerostream.core.events import Ending, Event, Step
from zerostream.workloads.memory import available_bytes

SLOTS = 1024
FIRST_ROOM = 384
"""Positions after its prompt that a stream is expected to need. It takes its pages only as it goes."""
MEMORY_SHARE = 0.8
"""Of the GPU's spare memory, what new streams may take. The rest is for those that grow, and for the steps."""
CACHE_SHARE, CPU_CACHE_BYTES = 0.25, 2**30
"""Of what streams may take, or on a CPU, the most that is kept for prefixes that nobody is using."""
STEP_FUNCTIONS = ("feed", "draw", "predict")
"""The graphs of a step, whose launches a comparison counts."""
STEP = Step()


class BatchedSession(Session):
    """Its events gather in `events`, which its batch hands over whenever the session is stepped."""

    batch: Batch[Any]

    def __init__(self, batch: Batch[Any], request: Any, options: Options) -> None:
        super().__init__(request, options)
        self.batch, self.slot, self.events = batch, SLOTS, list[Event]()
        self.ended = False
        self.prompt: np.ndarray | None = None
        """The rows [2, T] that are still to be fed, as the arguments of `embed`."""
        self.cached_tokens = 0
        """How many rows of its prompts were found in the prefix cache."""
        self.seen: Tensor | None = None
        self.forced: Tensor | None = None
        self.traced: list[tuple[Tensor, ...]] | None = None
        """Set to a list, it gets each step's choices and logits."""
        self._counted = batch.counts.copy()

    @property
    def width(self) -> int:
        return self.batch.width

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
    """The sessions of one model under one set of switches. The arrays have an entry for each slot."""

    samplers: ClassVar[int] = 1
    width: ClassVar[int] = WIDTH
    own_bytes = 0
    """What a session holds on the device, besides its pages."""

    def __init__(self, decoder: Decoder, capacity: int, options: Options) -> None:
        self.options, self.device = options, decoder.norm.weight.device
        self.decoder = BatchedDecoder(decoder, max(capacity, PAGE), fused=options.fusion)
        self.paging = PageTables(self.decoder, SLOTS)
        self.hidden = self.decoder.cos.new_zeros(BUCKETS[-1], decoder.config.width)
        self.expected, self.text_ids = np.zeros((2, SLOTS), np.int64)
        self.draws = np.zeros((self.samplers, SLOTS + 1), DRAW)
        self.draws["slot"] = np.arange(SLOTS + 1)
        self.free = list(reversed(range(SLOTS)))
        self.counts, self.used = Counter[str](), set[tally.Cost]()
        self.feeding, self.drawing = self.graphed(self.feed), self.graphed(self.draw)
        self._page_bytes, self._shortest_first = self.decoder.new_cache(1).nbytes, False
        self._allowed, self._measured = 0.0, -np.inf

    @abstractmethod
    def embed(self, text_ids: Tensor, sources: Tensor) -> Tensor:
        """The decoder's input. After a prompt, a row has its slot's entry of `text_ids`, and the slot as its source."""

    @abstractmethod
    def draw(self, draws: Tensor, traced: bool) -> tuple[Tensor, ...]:
        """From the rows of `hidden` that `draws` [samplers, streams, 12] name: tokens and, if `traced`, logits."""

    @abstractmethod
    def advance(self, sessions: Sequence[S]) -> None:
        """Take a step with `launch`, and give the sessions their events."""

    def feed(self, plan: Tensor, shape: Shape) -> None:
        (text_ids, sources, _), shares, tiles = shape.split(plan)
        self.hidden[: shape.rows] = self.decoder.paged(self.embed(text_ids, sources), shares, tiles)

    def graphed(self, step: Callable[..., Any], switch: str = "steady_graph") -> Callable[..., Any]:
        return Graphed(step, switch, limit=2 * len(BUCKETS), one_pool=True).under(self.options)

    def join(self, session: S, positions: int, shared: int = 0) -> None:
        """Give it a slot. Raises `Overloaded` if there is no room for its `positions` until another has left.

        Of those, `shared` are in pages that others hold already.
        """
        allowed, pool = self.allowed_bytes(), self.paging.pool
        pool.most_pages = allowed / self._page_bytes
        pool.most_idle = (CACHE_SHARE * allowed if self.device.type == "cuda" else CPU_CACHE_BYTES) / self._page_bytes
        pages = len(pool.holders) + ((self.expected - self.paging.rooms).clip(0).sum() + positions - shared) / PAGE
        needed = (SLOTS + 1 - len(self.free)) * self.own_bytes + pages * self._page_bytes
        if not self.free or (len(self.free) < SLOTS and needed > allowed):
            raise Overloaded("The server is busy: the GPU's memory is taken by other streams. Try again shortly.")
        session.slot = self.free.pop()
        self.expected[session.slot] = positions

    def leave(self, session: S) -> None:
        """Work that is queued for it comes before any for the next owner of its slot or its memory."""
        if session.slot != SLOTS:
            self.paging.release(session.slot)
            self.expected[session.slot] = 0
            self.free.append(session.slot)
        session.slot, session.ended, session.seen = SLOTS, True, None

    def allowed_bytes(self) -> float:
        if (now := time.monotonic()) > self._measured + 1:  # asking takes too long to do for every session
            held = (SLOTS - len(self.free)) * self.own_bytes + len(self.paging.pool) * self._page_bytes
            self._allowed, self._measured = MEMORY_SHARE * (available_bytes(self.device) + held), now
        return self._allowed

    def start(
        self, session: S, prompt: np.ndarray, seed: int, sampling: Sequence[Sampling], salt: bytes | None = None
    ) -> None:
        """Begin a sequence in its slot. Its `seen` must be ready.

        The first two rows of `prompt` are fed. Given a `salt`, it shares pages with prompts that have the same one,
        and begin alike in every row.
        """
        self.paging.begin(session.slot, prompt, salt)
        session.cached_tokens += (cached := self.paging.skip(session.slot, prompt.shape[1] - 1))
        session.prompt = prompt[:2, cached:]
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
        slots, paging = np.array([session.slot for session in drawn], np.int64), self.paging
        if (full := np.flatnonzero(paging.positions[slots] == paging.rooms[slots])).size:
            for index in full:
                drawn[index].apart(paging.reserve, slots[index], 1)
            return self.launch([session for session in ready if not session.ended])
        plan = Plan(paging.addresses[slots], paging.positions[slots], np.stack((self.text_ids[slots], slots)))
        paging.positions[slots] += 1
        last_rows, pieces = list(range(len(drawn))), []
        for session in self._in_turn([session for session in ready if session.prompt is not None]):
            if plan.room and (count := session.apart(self._add_piece, plan, session)):
                pieces.append((session.slot, count))
                if session.prompt is None:
                    drawn.append(session)
                    last_rows.append(plan.rows - 1)
        if not plan.rows:
            return None
        shape = plan.shape(self.device, self.width)
        rows, draws = plan.upload(shape, self._draws(drawn, last_rows, bucket(len(drawn), self.device)), self.device)
        paging.send()
        self.feeding(rows, shape)
        for piece in pieces:
            paging.publish(*piece)
        return (drawn, draws, self.drawing(draws, drawn[0].traced is not None)) if drawn else None

    def piece(self, session: S, inputs: np.ndarray, position: int, row: int) -> np.ndarray:
        """The arguments of `embed` for a piece of its prompt, which begins at `position` and at the step's `row`."""
        return inputs

    def warm(self) -> Iterator[Tensor]:
        """Run each bucket on padding, the largest first so that the rest fit in its memory. Yields each `draws`."""
        nothing = np.zeros((4, 0), np.int64)
        for size in reversed(BUCKETS if self.device.type == "cuda" else ()):
            for shape in {Shape.of(size, prompts, self.width) for prompts in (True, size > self.width)}:
                padding = self._draws([], [], min(size, self.width))
                rows, draws = Plan(nothing[0], nothing[1], nothing[2:]).upload(shape, padding, self.device)
                self.feeding(rows, shape)
            self.drawing(draws, False)
            yield draws

    def _in_turn(self, waiting: list[S]) -> list[S]:
        """Every other step the shortest prompt goes first, so that long and short ones both get on."""
        self._shortest_first ^= True
        if self._shortest_first:
            waiting.sort(key=lambda session: 0 if session.prompt is None else session.prompt.size)
        return waiting

    def _add_piece(self, plan: Plan, session: S) -> int:
        """Pass over what the cache has of its prompt, short of the last row, and add as much of the rest as fits."""
        assert session.prompt is not None
        paging, slot = self.paging, session.slot
        session.cached_tokens += (cached := paging.skip(slot, session.prompt.shape[1] - 1))
        inputs, rest = session.prompt[:, cached : cached + plan.room], session.prompt[:, cached + plan.room :]
        position, count = int(paging.positions[slot]), inputs.shape[1]
        paging.reserve(slot, count)
        plan.add(paging.addresses[slot], position, self.piece(session, inputs, position, plan.rows))
        paging.positions[slot] += count
        session.prompt = rest if rest.size else None
        return count

    def _draws(self, drawn: list[S], last_rows: list[int], streams: int) -> np.ndarray:
        slots = np.array([session.slot for session in drawn] + [SLOTS] * (streams - len(drawn)), np.int64)
        draws = self.draws.take(slots, axis=1)
        draws["row"][:, : len(drawn)] = last_rows
        self.draws["step"][:, slots] += 1
        if drawn and (forced := drawn[0].forced) is not None:  # a traced session is stepped alone
            draws["forced"][:, 0] = forced[len(drawn[0].traced or ())].data_ptr()
        return draws
