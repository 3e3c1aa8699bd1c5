"""Whisper on its device, and the single path's loop over a recording's windows and their tokens."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from optim import Graphed, Options, Store, Variants, int8
from optim.batching.plan import upload
from optim.kernels.whisper import TOKEN
from optim.measure.fidelity import Score
from zerostream.core.engine import Session, Steps, Trace
from zerostream.core.errors import Overloaded
from zerostream.core.events import Ending
from zerostream.workloads.paths import BatchingEngine
from zerostream.workloads.readback import Readback, one_ahead
from zerostream.workloads.transcription.attempt import Attempt
from zerostream.workloads.transcription.batch import SESSIONS, STRIDE, BatchedTranscript, WhisperBatch
from zerostream.workloads.transcription.fused import FusedTextDecoder, fuse
from zerostream.workloads.transcription.model import TextDecoder, Whisper
from zerostream.workloads.transcription.request import TranscriptChunk, TranscriptionRequest
from zerostream.workloads.transcription.rivals import Rival
from zerostream.workloads.transcription.timestamps import TimestampRules
from zerostream.workloads.transcription.transcript import WAIT_SECONDS, ErrorRate, Transcript, wait_until
from zerostream.workloads.transcription.vocabulary import Vocabulary
from zerostream.workloads.transcription.windows import WindowEncoder
from zerostream.workloads.workspace import Workspace

LONG_RECORDINGS = 32
"""The most at once. Each has a thread and a process that read it."""


class TranscriptionSession(Session):
    def __init__(self, engine: TranscriptionEngine, transcript: Transcript, options: Options) -> None:
        self.transcript = transcript
        self.forced: Tensor | None = None
        self.traced: list[tuple[Tensor, ...]] | None = None
        """Set to a list, it gets each token with its logits."""
        super().__init__(transcript.request, options, self._write(engine))

    def ending(self) -> Ending:
        return Ending("cancelled", self.transcript.details())

    def _write(self, engine: TranscriptionEngine) -> Steps:
        with closing(self.transcript), engine.workspace.lease() as take_turn:
            for _ in self._work(engine, take_turn):
                events = self.transcript.events()
                if self.transcript.over:
                    break
                yield events
                wait_until(self.resume_at)
        *last, ending = events
        yield last
        return ending  # type: ignore[return-value]

    def _work(self, engine: TranscriptionEngine, take_turn: Callable[[], None]) -> Iterator[None]:
        """Yields after each token, and whenever it has to wait for the recording."""

        def align(tokens: Sequence[int], opening: int, positions: int) -> list[int]:
            take_turn()
            return engine.encoder.align(engine.audio, tokens, opening, positions)

        ahead, encoded = self.options.steady_graph and engine.device.type == "cuda" and self.traced is None, None
        while True:
            hearing = self.transcript.next_hearing()
            for attempt in hearing.attempts(align) if hearing else [None]:
                if attempt is None:
                    self.resume_at = time.perf_counter() + WAIT_SECONDS
                    yield
                    continue
                take_turn()
                if attempt.window and attempt.window is not encoded:
                    engine.encoder.encode(encoded := attempt.window, engine.audio, self.options)
                readbacks = self._draws(engine, attempt, take_turn)
                for readback in one_ahead(readbacks) if ahead else readbacks:
                    attempt.take(*readback.wait()[0].tolist())
                    yield
                    if attempt.over:
                        break

    def _draws(
        self, engine: TranscriptionEngine, attempt: Attempt, take_turn: Callable[[], None]
    ) -> Iterator[Readback]:
        decoder, rules = engine.variants[self.options], engine.rules
        feed, draw = engine.feeding.under(self.options), engine.drawing.under(self.options)
        if isinstance(attempt, Rival):
            engine.cache.position.fill_(attempt.position)
            rules.branch(0, attempt)
        else:
            engine.cache.reset()
            rules.begin(0, attempt.key, attempt.temperature)
        for index in range(attempt.draws):
            take_turn()
            token = rules.states[:, TOKEN]
            if index < len(attempt.opening):
                *given, token = upload(np.array(attempt.opening[index]), engine.device).split(1)
                for each in given:
                    feed(decoder, each)
            if self.forced is not None and self.traced is not None:
                rules.force(0, self.forced[len(self.traced)])
            result, logits = draw(decoder, token)
            if self.traced is not None and index >= attempt.asks_language:
                self.traced.append((result[:, 0].long(), logits))
            yield Readback(result)


class TranscriptionEngine(BatchingEngine):
    """Random weights have no `error_rate`."""

    repeatable, slots = True, SESSIONS

    def __init__(self, model: Whisper, vocabulary: Vocabulary, store: Store, error_rate: ErrorRate | None) -> None:
        self.model, self.vocabulary, self.error_rate = model, vocabulary, error_rate
        self.device, self.encoder = model.decoder.table.device, WindowEncoder(model)
        self.variants = Variants(model.decoder, store, int8=partial(int8, columns=False), fusion=fuse)
        self.cache, self.audio = model.decoder.new_cache(), model.new_audio()
        self.rules = TimestampRules(vocabulary, self.device)
        self.workspace = Workspace(self.cache, self.audio, self.rules.states)
        self.feeding, self.drawing = Graphed(self.feed), Graphed(self.next_token)
        self._slot, self._long = torch.zeros(1, dtype=torch.int32, device=self.device), WeakSet[Session]()
        super().__init__(self.variants)

    def open(self, request: TranscriptionRequest, options: Options) -> Session:
        if request.long and not request.fixed_length and len(self._long) >= LONG_RECORDINGS:
            raise Overloaded(f"The server is busy: it is reading {LONG_RECORDINGS} long recordings. Try again shortly.")
        # On a GPU, a recording's own passages are company enough.
        several = request.vad and request.seconds > 60 and self.device.type == "cuda"
        several &= not (request.fixed_length or options.aoti)
        session = super().open(replace(request, shared=request.shared or several), options)
        if request.long:
            self._long.add(session)
        return session

    def close(self, session: Session) -> None:
        self._long.discard(session)
        super().close(session)

    def open_single(self, request: TranscriptionRequest, options: Options) -> Session:
        return TranscriptionSession(self, self._transcript(request, 1), options)

    def open_batched(self, batch: WhisperBatch, request: TranscriptionRequest, options: Options) -> BatchedTranscript:
        return BatchedTranscript(batch, self._transcript(request, STRIDE), options)

    def new_batch(self, model: TextDecoder, options: Options) -> WhisperBatch:
        return WhisperBatch(model, self.encoder, self.vocabulary, options)

    def trace(self, request: TranscriptionRequest, options: Options, forced: Trace | None = None) -> Trace:
        """Its choices are the language's place in the vocabulary's list, and then the tokens."""
        codes, path = [*self.vocabulary.languages, "en"], "batched" if request.path == "batched" else "single"
        language = codes[int(forced.choices[0])] if forced else request.language
        session = self.open(replace(request, language=language, retries=False, path=path), options)
        assert isinstance(session, TranscriptionSession | BatchedTranscript)
        session.forced, session.traced = forced.choices[1:] if forced else None, []
        try:
            for _ in self.drive([session], options):
                pass
        finally:
            self.close(session)
        tokens, logits = zip(*session.traced, strict=True)
        place = torch.tensor([codes.index(str(session.transcript.language.code))], device=self.device)
        return Trace(torch.cat([place, *tokens]), torch.cat(logits))

    def score(self, request: TranscriptionRequest, chunks: Sequence[TranscriptChunk]) -> Score:
        label, heard = "Word error rate", "".join(chunk.segment.text for chunk in chunks if chunk.segment).lstrip()
        if self.error_rate is None:
            return Score(label, None, "withheld, as random weights write no real words.")
        if not request.reference_text:
            return Score(label, None, "withheld, as the recording's true words were not given.")
        if any(chunk.cut for chunk in chunks):
            return Score(label, None, "withheld, as the budget cut the transcript short of the recording.")
        rate = self.error_rate(request.reference_text, heard, "en" if request.task == "translate" else request.language)
        return Score(label, rate, "withheld, as the true words are none." if rate is None else f"It wrote “{heard}”")

    def feed(self, decoder: TextDecoder, token: Tensor) -> Tensor:
        return decoder.step(token, self.cache, self.audio)

    def next_token(self, decoder: TextDecoder, token: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.feed(decoder, token)
        return self.rules.choose(logits, self._slot, isinstance(decoder, FusedTextDecoder)), logits

    def _transcript(self, request: TranscriptionRequest, stride: int) -> Transcript:
        return Transcript(request, self.vocabulary, self.model.bands, self.error_rate, stride)
