"""Many windows at once: those of many callers, and those of one long recording.

A session has one or more lanes. A lane is a row of the batch, and hears one passage after another.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optim import Options, Sampling, kernels
from optim.batching.buckets import WIDTH
from optim.batching.plan import Shape, places
from optim.kernels.whisper import TOKEN
from optim.measure import tally
from optim.quantisation.weight_only import operands
from zerostream.core.errors import Overloaded
from zerostream.core.events import Ending
from zerostream.workloads.batch import SLOTS, Batch, BatchedSession
from zerostream.workloads.readback import Readback
from zerostream.workloads.transcription.attempt import Attempt
from zerostream.workloads.transcription.features import AudioWindow
from zerostream.workloads.transcription.model import TextDecoder
from zerostream.workloads.transcription.rivals import Rival
from zerostream.workloads.transcription.timestamps import TimestampRules
from zerostream.workloads.transcription.transcript import WAIT_SECONDS, Transcript, wait_until
from zerostream.workloads.transcription.vocabulary import Vocabulary
from zerostream.workloads.transcription.windows import WindowEncoder

SESSIONS = WIDTH // 2
"""The most in a step. Each is sure of a lane, and the other half of the rows are for their further lanes."""
LANES = {"cuda": 32, "cpu": 2}
"""The most of one session. A CPU gains nothing from them, and they make its first words late."""
ENCODED = 4
"""Windows in one step. Each takes as long as several steps, for which everyone else waits."""
STRIDE = 8
"""Tokens to a chunk. The host's work on a chunk for every token would take longer than the step."""


class Lane(BatchedSession):
    def __init__(self, session: BatchedTranscript) -> None:
        super().__init__(session.batch, session.request, session.options)
        self.audio = torch.empty(0)
        self.window: AudioWindow | None = None
        """The one in `audio`."""
        self.attempts: Iterator[Attempt | None] | None = None
        self.attempt: Attempt | None = None
        self.drawn = -1
        """For its attempt, or -1 until that has begun."""


class BatchedTranscript(BatchedSession):
    batch: WhisperBatch
    width = SESSIONS

    def __init__(self, batch: WhisperBatch, transcript: Transcript, options: Options) -> None:
        super().__init__(batch, transcript.request, options)
        self.transcript, self.lanes = transcript, list[Lane]()
        self.lanes.append(batch.new_lane(self))

    def ending(self) -> Ending:
        self.account()
        return Ending("cancelled", self.transcript.details())

    def tell(self) -> None:
        self.events += self.transcript.events()
        self.ended = self.transcript.over


class WhisperBatch(Batch[Any]):
    """Each step is queued before the last one's tokens are read, so that the GPU never waits for the host."""

    def __init__(self, model: TextDecoder, encoder: WindowEncoder, vocabulary: Vocabulary, options: Options) -> None:
        super().__init__(model, vocabulary.capacity, options)  # type: ignore[arg-type]
        self.model, self.encoder, self.capacity = model, encoder, vocabulary.capacity
        self.decoder.cos.fill_(1)  # positions are learnt, so the attention kernel's RoPE must turn nothing
        self.decoder.sin.zero_()
        self.rules, self.like = TimestampRules(vocabulary, self.device, SLOTS + 1), encoder.model.new_audio()
        self.audios = torch.zeros(SLOTS + 1, dtype=torch.int64, device=self.device)
        # Torch's order of summing depends on the number of rows, so the means that centre a row are taken here.
        self.token_means, self.position_means = (each.float().mean(1, True) for each in (model.table, model.positions))
        self.own_bytes, self.text_ids[:] = self.like.nbytes, -1
        self._further = 0
        self._unread: tuple[list[tuple[BatchedTranscript, Attempt]], Readback] | None = None

    def embed(self, text_ids: Tensor, sources: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        tokens = torch.where(text_ids < 0, self.rules.states[sources, TOKEN], text_ids)
        x = self.model.table[tokens] + self.model.positions[positions]
        return (x - (self.token_means[tokens] + self.position_means[positions])).to(x.dtype)

    def feed(self, plan: Tensor, shape: Shape) -> None:
        (text_ids, sources, positions), shares, tiles = shape.split(plan)
        run, own, decoder = kernels.for_tensor(plan, "batched"), kernels.for_tensor(plan, "whisper"), self.decoder
        reads = decoder.reads(shares, tiles)
        x, fused = self.embed(text_ids, sources, positions), decoder.fused
        audios = self.audios[sources] * (positions >= 0)

        def project(rows: Tensor, linear: Any) -> Tensor:
            parts = run.matmul(rows, *operands(linear), parts=fused)
            return parts if fused else parts[:, None]

        def add_norm(parts: Tensor | None, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
            if parts is not None and not fused:
                residual, parts = residual + parts[:, 0], None
            return run.add_norm(parts, residual, norm.weight, norm.eps)

        delta = None
        layer: Any
        for index, layer in enumerate(self.model.layers):
            normed, x = add_norm(delta, x, layer.attention_norm)
            qkv = project(normed, layer.qkv)
            attended = run.attend_pages(qkv, reads, decoder.page, index, decoder.cos, decoder.sin)
            normed, x = add_norm(project(attended, layer.out), x, layer.cross_norm)
            heard = own.attend_audio(project(normed, layer.cross_q), audios, self.like, index)
            normed, x = add_norm(project(heard, layer.cross_out), x, layer.mlp_norm)
            delta = project(own.gelu(run.matmul(normed, *operands(layer.up))), layer.down)
            if fused:
                tally.count("fusion")
        self.hidden[: len(x)] = add_norm(delta, x, self.model.norm)[0] + self.model.norm.bias

    def draw(self, draws: Tensor, traced: bool) -> tuple[Tensor, ...]:
        (rows, slots), head = places(draws), self.model.table if self.model.head is None else self.model.head
        logits = kernels.for_tensor(draws, "batched").matmul(self.hidden[rows], head)
        results = self.rules.choose(logits, slots)
        return (results, logits) if traced else (results,)

    def new_lane(self, session: BatchedTranscript) -> Lane:
        lane, audio = Lane(session), self.encoder.model.new_audio()
        self.join(lane, self.capacity)
        lane.audio = audio
        self.audios[lane.slot].fill_(audio.data_ptr())
        self._further += bool(session.lanes)
        return lane

    def leave(self, session: BatchedTranscript) -> None:
        session.transcript.close()
        while session.lanes:
            self._release(session, session.lanes[-1])
        session.ended = True

    def advance(self, sessions: Sequence[BatchedTranscript]) -> None:
        wait_until(min(session.resume_at for session in sessions))
        for session in sessions:
            if not session.ended:
                session.apart(self._occupy, session)
        owners = {lane: session for session in sessions if not session.ended for lane in session.lanes if lane.attempt}
        waiting = [lane for lane in owners if lane.drawn < 0]
        for lane in sorted(waiting, key=lambda lane: owners[lane].lanes.index(lane))[:ENCODED]:
            owners[lane].apart(self._begin, lane)
        step = self._launch(owners)
        earlier, self._unread = self._unread, step
        if earlier:
            for (session, attempt), result in zip(earlier[0], earlier[1].wait().tolist(), strict=False):
                if not (session.ended or attempt.over):
                    session.apart(attempt.take, *result)
        busy = set(owners.values())
        for session in sessions:
            if not session.ended:
                session.apart(session.tell)
                session.resume_at = 0.0 if session in busy else time.perf_counter() + WAIT_SECONDS

    def _launch(
        self, owners: dict[Lane, BatchedTranscript]
    ) -> tuple[list[tuple[BatchedTranscript, Attempt]], Readback] | None:
        ready = [lane for lane in owners if lane.attempt and 0 <= lane.drawn < lane.attempt.draws]
        if ready and (first := owners[ready[0]]).traced is not None:  # which is stepped alone, and never ahead
            if self._unread:
                return None
            ready[0].traced = first.traced
            if first.forced is not None:
                self.rules.force(ready[0].slot, first.forced[len(first.traced)])
        step, drawn = self.launch(ready), []
        for lane in ready:
            if lane.events:
                owners[lane].end(lane.events.pop())  # type: ignore[arg-type]
        if step is None:
            return None
        for lane in step[0]:
            drawn.append((owners[lane], attempt := lane.attempt))
            lane.drawn += 1
            if lane.drawn < len(attempt.opening):
                lane.prompt = _rows(lane, attempt.opening[lane.drawn])
            if lane.traced is not None and lane.drawn > attempt.asks_language:
                lane.traced.append((step[2][0][:1, 0].long(), step[2][1][:1]))
        return drawn, Readback(step[2][0])

    def _occupy(self, session: BatchedTranscript) -> None:
        """Give each of its lanes the next thing to do, and take or give back lanes as there are passages for them."""
        for lane in list(session.lanes):
            if not self._carry_on(session, lane) and len(session.lanes) > 1:
                self._release(session, lane)
        most = LANES[self.device.type] if session.traced is None else 1
        while len(session.lanes) < most and self._further < SESSIONS and session.transcript.has_more():
            with suppress(Overloaded):
                session.lanes.append(lane := self.new_lane(session))
                if self._carry_on(session, lane):
                    continue
            break

    def _carry_on(self, session: BatchedTranscript, lane: Lane) -> bool:
        """False if there is no passage for it."""
        if lane.attempt and not lane.attempt.over:
            return True
        lane.attempt, lane.drawn = None, -1
        while True:
            if lane.attempts is None:
                if (hearing := session.transcript.next_hearing()) is None:
                    return False
                lane.attempts = hearing.attempts(partial(self.encoder.align, lane.audio))
            for attempt in lane.attempts:
                lane.attempt = attempt
                if isinstance(attempt, Rival):  # it needs no encoding, so it does not wait for `_begin`
                    self.paging.positions[lane.slot], lane.drawn = attempt.position, 0
                    self.rules.branch(lane.slot, attempt)
                return True
            lane.attempts = None

    def _begin(self, lane: Lane) -> None:
        attempt = lane.attempt
        assert attempt is not None
        if attempt.window and attempt.window is not lane.window:
            self.encoder.encode(attempt.window, lane.audio, self.options)
            lane.window = attempt.window
        self.rules.begin(lane.slot, attempt.key, attempt.temperature)
        self.start(lane, _rows(lane, attempt.opening[0]), 0, [Sampling()])
        lane.drawn = 0

    def _release(self, session: BatchedTranscript, lane: Lane) -> None:
        super().leave(lane)
        session.lanes.remove(lane)
        self._further -= bool(session.lanes)


def _rows(lane: Lane, tokens: list[int]) -> np.ndarray:
    return np.array([tokens, [lane.slot] * len(tokens)], np.int64)
