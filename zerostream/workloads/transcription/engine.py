"""The loop over a recording's windows, and over each window's tokens."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from optim import Graphed, Options, Store, Variants, int8
from optim.layers.sampling import draw_noise
from optim.measure.fidelity import Score
from zerostream.core.engine import Engine, Session, Steps, Trace
from zerostream.core.events import Ending, Step
from zerostream.media.subtitles import HEADERS
from zerostream.workloads.readback import Readback, one_ahead
from zerostream.workloads.transcription.fused import fuse
from zerostream.workloads.transcription.model import TextDecoder, Whisper
from zerostream.workloads.transcription.timestamps import TimestampRules
from zerostream.workloads.transcription.transcript import (
    WINDOW_FRAMES,
    Transcript,
    TranscriptChunk,
    TranscriptionRequest,
)
from zerostream.workloads.transcription.vocabulary import Vocabulary
from zerostream.workloads.workspace import Workspace

ErrorRate = Callable[[str, str, str | None], float | None]
"""From the true words, the transcript and its language."""


class TranscriptionSession(Session):
    def __init__(self, engine: TranscriptionEngine, request: TranscriptionRequest, options: Options) -> None:
        self.transcript = Transcript(request, engine.vocabulary)
        super().__init__(request, options, self._write(engine))

    def ending(self) -> Ending:
        return Ending("cancelled", self.transcript.details())

    def _write(self, engine: TranscriptionEngine) -> Steps:
        transcript, request = self.transcript, self.request
        if request.format in HEADERS:
            yield TranscriptChunk(0, HEADERS[request.format])
        with closing(engine.chunks(transcript, self.options)) as chunks:
            for chunk in chunks:
                yield [Step(), chunk] if chunk.steps else chunk
        if not transcript.steps:  # a silent recording has been heard too
            yield TranscriptChunk(0)
        details = transcript.details()
        if transcript.steps == request.max_steps:
            note = None if request.fixed_length else "The token limit ended the transcript before the recording's end."
            return Ending("max_tokens", details, note)
        rate = None
        if request.reference_text and engine.error_rate:
            rate = engine.error_rate(request.reference_text, transcript.text, request.language)
            details["word_error_rate"] = rate
        return Ending("end_of_recording", details, None if rate is None else f"Word error rate: {rate:.1%}.")


class TranscriptionEngine(Engine):
    """Random weights have no `error_rate`."""

    repeatable = True

    def __init__(self, model: Whisper, vocabulary: Vocabulary, store: Store, error_rate: ErrorRate | None) -> None:
        self.model, self.vocabulary, self.error_rate = model, vocabulary, error_rate
        self.device = model.decoder.table.device
        self.variants = Variants(model.decoder, store, int8=partial(int8, columns=False), fusion=fuse)
        self.cache, self.audio = model.decoder.new_cache(), model.new_audio()
        self.rules = TimestampRules(vocabulary, self.device)
        self._workspace = Workspace(self.cache, self.audio, self.rules.earliest, self.rules.after_timestamp)
        self._encode, self._feed, self._next = Graphed(self.encode), Graphed(self.feed), Graphed(self.next_token)

    def open(self, request: TranscriptionRequest, options: Options) -> Session:
        return TranscriptionSession(self, request, options)

    def trace(self, request: TranscriptionRequest, options: Options, forced: Trace | None = None) -> Trace:
        """Its choices are the language's place in the vocabulary's list, and then the tokens."""
        transcript, codes = Transcript(request, self.vocabulary), [*self.vocabulary.languages, "en"]
        drawn: list[tuple[Tensor, Tensor]] = []
        if forced:
            transcript.language = codes[int(forced.choices[0])]
        for _ in self.chunks(transcript, options, iter(forced.choices[1:, None]) if forced else None, drawn):
            pass
        tokens, logits = zip(*drawn, strict=True)
        language = torch.tensor([codes.index(str(transcript.language))], device=self.device)
        return Trace(torch.cat([language, *tokens]), torch.cat(logits))

    def score(self, request: TranscriptionRequest, chunks: Sequence[TranscriptChunk]) -> Score:
        label, heard = "Word error rate", "".join(chunk.segment.text for chunk in chunks if chunk.segment).lstrip()
        if self.error_rate is None:
            return Score(label, None, "withheld, as random weights write no real words.")
        if not request.reference_text:
            return Score(label, None, "withheld, as the recording's true words were not given.")
        if any(chunk.cut for chunk in chunks):
            return Score(label, None, "withheld, as the budget cut the transcript short of the recording.")
        rate = self.error_rate(request.reference_text, heard, request.language)
        return Score(label, rate, "withheld, as the true words are none." if rate is None else f"It wrote “{heard}”")

    def chunks(
        self,
        transcript: Transcript,
        options: Options,
        forced: Iterator[Tensor] | None = None,
        drawn: list[tuple[Tensor, Tensor]] | None = None,
    ) -> Generator[TranscriptChunk, None, None]:
        """Fill `transcript`. `forced` dictates the tokens, and `drawn` collects each with its logits."""
        request, decoder = transcript.request, self.variants[options]
        noises = self._noises(request)
        ahead = options.steady_graph and self.device.type == "cuda" and drawn is None

        def draws(take_turn: Callable[[], None], opening: list[int]) -> Iterator[Readback]:
            logits = self._begin(decoder, opening, options)
            token = self.rules.begin(logits, next(noises))
            while True:
                token = token if forced is None else next(forced)
                if drawn is not None:
                    drawn.append((token, logits))
                yield Readback(token)
                take_turn()
                token, logits = self._next.under(options)(decoder, token, next(noises))

        with self._workspace.lease() as take_turn:
            while (window := transcript.next_window()) is not None:
                take_turn()
                features = torch.from_numpy(window).to(self.device).to(self.audio.dtype)
                self._encode.under(options)(F.pad(features, (0, WINDOW_FRAMES - features.shape[1])))
                transcript.language = transcript.language or self._detect_language(decoder, options)
                opening = self.vocabulary.opening(transcript.language, request.prompt)
                readbacks = islice(draws(take_turn, opening), self.cache.capacity - len(opening))
                for readback in one_ahead(readbacks) if ahead else readbacks:
                    (token,) = readback.tokens()
                    yield transcript.add(token)
                    if transcript.steps == request.max_steps:
                        yield TranscriptChunk(0, cut=True)
                        return
                    if token == self.vocabulary.end:
                        break
                yield transcript.end_window()

    def encode(self, features: Tensor) -> None:
        self.audio.copy_(self.model.encode(features))

    def feed(self, decoder: TextDecoder, token: Tensor) -> Tensor:
        return decoder.step(token, self.cache, self.audio)

    def next_token(self, decoder: TextDecoder, token: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.feed(decoder, token)
        return self.rules.follow(token, logits, noise), logits

    def _begin(self, decoder: TextDecoder, tokens: list[int], options: Options) -> Tensor:
        self.cache.reset()
        for token in torch.tensor(tokens, device=self.device).split(1):
            logits = self._feed.under(options)(decoder, token)
        return logits

    def _detect_language(self, decoder: TextDecoder, options: Options) -> str:
        languages = self.vocabulary.languages
        logits = self._begin(decoder, [self.vocabulary.start], options)
        return list(languages)[int(logits[0, list(languages.values())].argmax())]

    def _noises(self, request: TranscriptionRequest) -> Iterator[Tensor]:
        none, generator = torch.zeros(1, device=self.device), torch.Generator(self.device).manual_seed(request.seed)
        while True:
            yield (
                -request.temperature * draw_noise(self.rules.ids.shape, generator).log()
                if request.temperature
                else none
            )
