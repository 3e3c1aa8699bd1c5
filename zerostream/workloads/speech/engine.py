"""A speech model on its device."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optim import Options, Store
from optim.cache import Cache
from optim.measure import tally
from optim.measure.fidelity import Fidelity, Score, token_fidelity
from zerostream.core.engine import Session, Trace
from zerostream.core.errors import CheckpointError
from zerostream.weights.checkpoints import placed
from zerostream.workloads.paths import BatchingEngine
from zerostream.workloads.speech import transcription
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.batch import BatchedSpeech, SpeechBatch, Tables
from zerostream.workloads.speech.codec.vocoder import Vocoder
from zerostream.workloads.speech.config import SpeechConfig
from zerostream.workloads.speech.frames import Frame, FrameLoop
from zerostream.workloads.speech.loader import Networks
from zerostream.workloads.speech.model import SpeechNetwork
from zerostream.workloads.speech.prompt import Encoder, Prompt
from zerostream.workloads.speech.request import CAPACITY, SpeechRequest
from zerostream.workloads.speech.single import SpeechSession
from zerostream.workloads.speech.text_feed import TextFeed


@dataclass
class Progress:
    """For a caller of `frames` to watch: the segment being spoken, from 1, and those that reached their cap."""

    segment: int = 1
    capped: list[int] = field(default_factory=list)


class SpeechEngine(BatchingEngine):
    """`encode` is for text that is streamed in."""

    repeatable = True

    def __init__(
        self,
        config: SpeechConfig,
        networks: Networks,
        device: torch.device,
        dtype: torch.dtype,
        store: Store,
        encode: Encoder | None = None,
    ) -> None:
        self.config, self.device, self.seeded, self.encode = config, device, networks.weights == "seeded", encode
        codec, self._codec_cost = networks.shared.on(device)
        self.model = placed(networks.model, device, dtype)
        self.loop = FrameLoop(config, self.model, store)
        self.vocoder = Vocoder(codec, networks.shared.variants(device))
        self._tables = Cache[None, Tables]("transform")
        super().__init__(self.loop.variants)

    def open(self, request: SpeechRequest, options: Options) -> Session:
        tally.use(self._codec_cost)
        return super().open(request, options)

    def open_single(self, request: SpeechRequest, options: Options) -> Session:
        script = TextFeed(request, self.encode)
        frames = self.frames(request, options, None, script)
        return SpeechSession(request, options, script, frames, self.vocoder, self.upload, self.seeded)

    def open_batched(self, batch: SpeechBatch, request: SpeechRequest, options: Options) -> BatchedSpeech:
        self._shared_tables()  # so that they count as used
        return BatchedSpeech(batch, request, options)

    def new_batch(self, model: SpeechNetwork, options: Options) -> SpeechBatch:
        return SpeechBatch(model, self._shared_tables(), options)

    def _shared_tables(self) -> Tables:
        parts = self.model, self.vocoder.codec, self.loop, self.config.ids, self.encode, self.seeded
        return self._tables.get(None, lambda: Tables(*parts))

    def frames(
        self,
        request: SpeechRequest,
        options: Options,
        forced: Tensor | None = None,
        progress: TextFeed | Progress | None = None,
    ) -> Generator[Any, None, None]:
        """Each segment's frames up to its end token or cap, and `max_steps` in all. `forced` [steps, 16] dictates them.

        While it waits for text, it yields None.
        """
        voice, script = request.voice, progress if isinstance(progress, TextFeed) else TextFeed(request)
        embedding = self.upload(voice.embedding) if voice else None
        reference = self.upload(voice.codes) if voice and voice.codes is not None else None
        while not script.over:
            if script.waiting:
                yield None
                continue
            rows, anchor = self.rows(script.begin(), embedding, reference), []
            if progress:
                progress.segment, progress.capped = script.segment, script.capped
            generator = torch.Generator(self.device).manual_seed(script.seed)
            dictated = None if forced is None else forced[script.made :]
            with closing(
                self.loop.frames(rows, options, request.sampling, generator, CAPACITY, forced=dictated, script=script)
            ) as frames:
                while script.speaking and not script.over:
                    if script.waiting:
                        yield None
                    elif (frame := next(frames, None)) is None:
                        script.end_segment()
                    else:
                        anchor += [frame.codes] * script.anchoring
                        script.advance()
                        yield frame
            if anchor:
                reference = torch.stack(anchor)

    def rows(self, prompt: Prompt, embedding: Tensor | None = None, reference: Tensor | None = None) -> Tensor:
        """What the talker is primed with [T, H]."""
        rows = self.model.embed_prompt(torch.tensor(prompt.text_ids), self.upload(np.array(prompt.codec_ids)))
        if embedding is not None:
            rows[prompt.speaker_row] += embedding.to(rows.dtype)
        if reference is not None:
            rows[-len(reference) :] += self.model.embed_frames(reference)
        return rows

    def trace(self, request: SpeechRequest, options: Options, forced: Trace | None = None) -> Trace:
        choices = forced.choices if forced else None
        if request.path == "batched":
            frames = [Frame(*step) for step in self.trace_batched(request, options, choices)]
        else:
            frames = list(self.frames(request, options, choices))
        size = self.config.codec.codebook_size
        logits = [torch.cat((frame.first_logits[:, :size], frame.rest_logits)) for frame in frames]
        # The first frame's talker logits come from the prefill, which does not use the one-row kernels or FP8.
        return Trace(torch.stack([frame.codes for frame in frames]), torch.stack(logits)[1:])

    def fidelity(self, reference: Trace, candidate: Trace) -> Fidelity:
        pairs = zip(reference.outputs.unbind(1), candidate.outputs.unbind(1), strict=True)
        return replace(super().fidelity(reference, candidate), codebooks=[token_fidelity(*pair) for pair in pairs])

    def score(self, request: SpeechRequest, chunks: Sequence[AudioChunk]) -> Score:
        label = "Word error rate"
        if self.seeded:
            return Score(label, None, "withheld, as random weights make noise and not words.")
        if chunks[-1].cut:
            return Score(label, None, "withheld, as the frame limit or the budget cut the speech short of the text.")
        samples = np.concatenate([chunk.samples for chunk in chunks])
        try:
            heard = transcription.transcribe(samples, request.language, str(self.device))  # GPU time is running anyway
        except CheckpointError as error:
            return Score(label, None, f"withheld. {error}")
        said = " ".join(segment.text for segment in request.segments)
        if (rate := transcription.word_error_rate(said, heard, request.language)) is None:
            return Score(label, None, "withheld, as the text has no words.")
        return Score(label, rate, f"{transcription.whisper_name()} heard “{heard}”")

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)
