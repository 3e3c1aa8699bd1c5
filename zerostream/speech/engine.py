"""A speech request as a stream of audio chunks."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain, islice, repeat

import torch
from torch import Tensor

from optim import Options, Store
from zerostream.fidelity import Fidelity, token_fidelity
from zerostream.speech.codec import Codec
from zerostream.speech.config import SpeechConfig
from zerostream.speech.frames import Frame, FrameLoop
from zerostream.speech.model import SpeechModel
from zerostream.speech.request import SpeechRequest
from zerostream.speech.vocoder import Vocoder
from zerostream.workload import Chunk, Ending, Engine, Step, Trace


class SpeechEngine(Engine):
    def __init__(self, config: SpeechConfig, model: SpeechModel, codec: Codec, store: Store) -> None:
        self.config, self.model, self.device = config, model, model.first_table.device
        self.loop, self.vocoder = FrameLoop(config, model, store), Vocoder(codec)

    def stream(self, request: SpeechRequest, options: Options) -> Generator[Step | Chunk, None, Ending]:
        self.vocoder.reset()
        frames, made = self.frames(request, options), 0
        for size in chain(request.chunk_frames, repeat(request.chunk_frames[-1])):
            codes = []
            for frame in islice(frames, size):
                codes.append(frame.codes)
                yield Step()
            if codes:
                yield self.vocoder.sound(codes, size, options)
            made += len(codes)
            if len(codes) < size:
                break
        if made < request.max_steps:
            return Ending("end_token")
        if made < request.cap or request.fixed_length:
            return Ending("max_frames")
        return Ending(
            "runaway_cap", note=f"No end token came, so speech stopped at the cap for this text: {made} frames."
        )

    def trace(self, request: SpeechRequest, options: Options, forced: Trace | None = None) -> Trace:
        frames = list(self.frames(request, options, forced.choices if forced else None))
        size = self.config.codec.codebook_size
        logits = [torch.cat((frame.first_logits[:, :size], frame.rest_logits)) for frame in frames]
        # The first frame's talker logits come from the prefill, which no switch touches.
        return Trace(torch.stack([frame.codes for frame in frames]), torch.stack(logits)[1:])

    def fidelity(self, reference: Trace, candidate: Trace) -> Fidelity:
        pairs = zip(reference.outputs.unbind(1), candidate.outputs.unbind(1), strict=True)
        return replace(super().fidelity(reference, candidate), codebooks=[token_fidelity(*pair) for pair in pairs])

    def frames(self, request: SpeechRequest, options: Options, forced: Tensor | None = None) -> Iterator[Frame]:
        """Frames up to the end token or `max_steps`. `forced` [steps, 16] dictates their codes."""
        rows = self.model.embed_prompt(
            *torch.tensor([request.prompt.text_ids, request.prompt.codec_ids], device=self.device)
        )
        generator = torch.Generator(self.device).manual_seed(request.seed)
        return self.loop.frames(
            rows,
            options,
            request.sampling,
            generator,
            request.max_steps,
            may_end=not request.fixed_length,
            forced=forced,
        )
