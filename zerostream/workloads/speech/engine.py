"""A speech request as a stream of audio chunks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optim import Options, Store
from optim.measure import tally
from zerostream.core.engine import Engine, Trace
from zerostream.core.errors import CheckpointError
from zerostream.core.events import Ending, Status, Step
from zerostream.core.fidelity import Fidelity, Score, token_fidelity
from zerostream.weights.checkpoints import placed
from zerostream.workloads.speech import transcription
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import SpeechConfig
from zerostream.workloads.speech.frames import Frame, FrameLoop
from zerostream.workloads.speech.loader import Networks
from zerostream.workloads.speech.prompt import Prompt
from zerostream.workloads.speech.request import CAPACITY, SpeechRequest
from zerostream.workloads.speech.vocoder import Vocoder


@dataclass
class Progress:
    """Segments are numbered from 1."""

    segment: int = 1
    capped: list[int] = field(default_factory=list)
    """The segments that reached their cap with no end token."""


class SpeechEngine(Engine):
    def __init__(
        self, config: SpeechConfig, networks: Networks, device: torch.device, dtype: torch.dtype, store: Store
    ) -> None:
        self.config, self.device, self.seeded = config, device, networks.weights == "seeded"
        codec, self._codec_cost = networks.shared.on(device)
        self.model = placed(networks.model, device, dtype)
        self.loop = FrameLoop(config, self.model, store)
        self.vocoder = Vocoder(codec, networks.shared.variants(device))
        self._padding = self.loop.padding.clone()

    def stream(self, request: SpeechRequest, options: Options) -> Generator[Any, None, Ending]:
        """The codec runs on across segments as if they were one, so there is no click between them."""
        tally.use(self._codec_cost)
        self.vocoder.reset()
        if request.voice and request.voice.codes is not None:
            self.vocoder.prime(self._upload(request.voice.codes), options)
        progress, count, announced = Progress(), len(request.segments), None
        frames, made = self.frames(request, options, None, progress), 0
        decoding: list[Callable[[], AudioChunk]] = []
        for size in chain(request.chunk_frames, repeat(request.chunk_frames[-1])):
            codes: list[Tensor] = []
            for frame in islice(frames, size):
                if codes and decoding:  # two frames on, it is ready
                    yield decoding.pop()()
                codes.append(frame.codes)
                status = f"Speaking segment {progress.segment} of {count}…" if count > 1 else None
                if status and status != announced and not request.fixed_length:
                    yield Status(status, (progress.segment - 1) / count)  # it stands for this frame's step too
                else:
                    yield Step()
                announced = status
            made += len(codes)
            if decoding:
                yield decoding.pop()()
            if codes:
                cut = made == request.max_steps < request.cap
                decoding.append(self.vocoder.begin(codes, size, options, status=announced, cut=cut, seeded=self.seeded))
                first, last = made == len(codes), len(codes) < size
                if first or last or not self.vocoder.overlaps(options):
                    yield decoding.pop()()
            if len(codes) < size:
                break
        return _ending(request, made, progress)

    def frames(
        self, request: SpeechRequest, options: Options, forced: Tensor | None = None, progress: Progress | None = None
    ) -> Iterator[Frame]:
        """Each segment's frames up to its end token or cap, and `max_steps` in all. `forced` [steps, 16] dictates them.

        A designed voice has no speaker row, so each prompt would invent a new one. Its later segments are therefore
        spoken as continuations of its first, whose text and frames take the place of a cloned voice's reference.
        """
        voice, progress, made = request.voice, progress or Progress(), 0
        embedding = self._upload(voice.embedding) if voice else None
        transcript = request.transcript
        reference = self._upload(voice.codes) if voice and voice.codes is not None else None
        for number, segment in enumerate(request.segments, 1):
            if made == request.max_steps:
                return
            progress.segment = number
            prompt = request.direction.prompt(segment.tokens, transcript, 0 if reference is None else len(reference))
            room = CAPACITY - len(prompt) - 1
            cap = room if request.fixed_length and number == len(request.segments) else min(segment.cap, room)
            frames = self.loop.frames(
                self.rows(prompt, embedding, reference),
                options,
                request.sampling,
                torch.Generator(self.device).manual_seed(request.seed + number - 1),
                min(cap, request.max_steps - made),
                may_end=not request.fixed_length,
                forced=None if forced is None else forced[made:],
            )
            spoken = []
            for frame in self._feeding(prompt.queue, frames):
                spoken.append(frame.codes)
                yield frame
            made += len(spoken)
            if len(spoken) == cap and not request.fixed_length:
                progress.capped.append(number)
            if request.direction.speaker is None and reference is None:
                transcript, reference = segment.tokens, torch.stack(spoken)

    def rows(self, prompt: Prompt, embedding: Tensor | None = None, reference: Tensor | None = None) -> Tensor:
        """What the talker is primed with [T, H]."""
        rows = self.model.embed_prompt(torch.tensor(prompt.text_ids), self._upload(np.array(prompt.codec_ids)))
        if embedding is not None:
            rows[prompt.speaker_row] += embedding.to(rows.dtype)
        if reference is not None:
            rows[-len(reference) :] += self.model.embed_frames(reference)
        return rows

    def trace(self, request: SpeechRequest, options: Options, forced: Trace | None = None) -> Trace:
        frames = list(self.frames(request, options, forced.choices if forced else None))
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

    def _feeding(self, queue: Sequence[int], frames: Iterator[Frame]) -> Iterator[Frame]:
        """The talker adds `loop.padding` to each frame that it is fed. Queued text takes its place, an id a frame."""
        self.loop.padding.copy_(self._padding)
        waiting = iter([*self.model.embed_text(torch.tensor(queue)), self._padding] if queue else [])
        for frame in frames:
            if (row := next(waiting, None)) is not None:
                self.loop.padding.copy_(row)
            yield frame

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)


def _ending(request: SpeechRequest, made: int, progress: Progress) -> Ending:
    count, reason, notes = len(request.segments), "end_token", []
    if progress.capped:
        reason, which = "runaway_cap", ", ".join(map(str, progress.capped))
        notes.append(
            f"No end token came in segment {which} of {count}, so speech there stopped at the cap for its text."
            if count > 1
            else f"No end token came, so speech stopped at the cap for this text: {made} frames."
        )
    if request.fixed_length:
        reason = "max_frames"
    elif made == request.max_steps < request.cap:
        reason = "max_frames"
        where = f", in segment {progress.segment} of {count}" if count > 1 else ""
        notes.append(f"Speech stopped at the limit of {made} frames{where}.")
    return Ending(reason, {"segments": count}, " ".join(notes) or None)
