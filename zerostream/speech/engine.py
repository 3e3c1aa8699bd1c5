"""The frame loop."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch import Tensor

from optim import Graphed, Options, Store, Variants
from optim.sampling import FORCING, draw_noise, forcing_noise, penalise
from zerostream.errors import RunError
from zerostream.fidelity import Fidelity, token_fidelity
from zerostream.readback import Readback
from zerostream.speech.audio import AudioChunk
from zerostream.speech.codec import Codec, CodecState
from zerostream.speech.config import CODEBOOKS, FRAME_SAMPLES, SpeechConfig
from zerostream.speech.model import SpeechModel
from zerostream.speech.request import CAPACITY, SpeechRequest
from zerostream.workload import Chunk, Ending, Engine, Step, Trace

MIN_FRAMES = 2
"""The end token cannot be drawn before this many frames."""


@dataclass(frozen=True)
class Frame:
    codes: Tensor
    first_logits: Tensor
    rest_logits: Tensor


class SpeechEngine(Engine):
    def __init__(self, config: SpeechConfig, model: SpeechModel, codec: Codec, store: Store) -> None:
        self.config, self.model, self.device = config, model, model.first_table.device
        self.variants = Variants(model, store)
        self.talker_cache = model.talker.new_cache(CAPACITY)
        self.predictor_cache = model.predictor.new_cache(CODEBOOKS)
        self.codec_state = CodecState(codec)
        self.padding = model.embed_text(torch.tensor([config.ids.text_pad], device=self.device))

        ids = torch.arange(config.talker_vocabulary, device=self.device)
        self.seen = torch.zeros_like(ids, dtype=torch.bool)
        self.audio_only = torch.where(ids < config.codec.codebook_size, 0.0, -torch.inf)
        self.audio_or_end = torch.where(ids == config.ids.eos, 0.0, self.audio_only)

        # Keyed on whether they are graphed. The variant is an argument, so each gets its own graph.
        self._talk = cache(lambda on: Graphed(self.talk, "steady_graph", enabled=on))
        self._predict = cache(lambda on: Graphed(SpeechModel.predict, "predictor_graph", enabled=on))
        self._decode = cache(lambda on: Graphed(codec.decode, "steady_graph", enabled=on))

    def stream(self, request: SpeechRequest, options: Options) -> Generator[Step | Chunk, None, Ending]:
        self.codec_state.reset()
        frames, made = self.frames(request, options), 0
        for size in chain(request.chunk_frames, repeat(request.chunk_frames[-1])):
            codes = []
            for frame in islice(frames, size):
                codes.append(frame.codes)
                yield Step()
            if codes:
                yield self._sound(codes, size, options)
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
        model = self.variants[options]
        talk, predict = self._talk(options.steady_graph), self._predict(options.predictor_graph)
        settings = (request.sampling if forced is None else FORCING).tensor(self.device)
        generator = torch.Generator(self.device).manual_seed(request.seed)
        shape = (CODEBOOKS, self.config.talker_vocabulary)

        hidden, codes = self._prefill(request), None
        for index in range(request.max_steps):
            noise = draw_noise(shape, generator) if forced is None else forcing_noise(forced[index], shape[1])
            allowed = self.audio_only if request.fixed_length or index < MIN_FRAMES else self.audio_or_end
            if codes is None:
                first, first_logits = self._draw_first(model, hidden, noise[0], settings, allowed)
            else:
                hidden, first, first_logits = talk(model, codes, noise[0], settings, allowed)
            # The predictor is queued before the host looks at the code, so the GPU never waits for it.
            drawn = Readback(first)
            rest_noise = noise[1:, : model.codebook_size]
            codes, rest_logits = predict(model, hidden, first, rest_noise, settings, self.predictor_cache)
            if drawn.tokens() == [self.config.ids.eos]:
                return
            yield Frame(codes, first_logits, rest_logits)

    def talk(
        self, model: SpeechModel, codes: Tensor, noise: Tensor, settings: Tensor, allowed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Feed the talker a frame; returns its hidden state, and the next frame's first code and logits."""
        hidden = model.talker.step(model.embed_frames(codes[None]) + self.padding, self.talker_cache)
        return hidden, *self._draw_first(model, hidden, noise, settings, allowed)

    def _draw_first(
        self, model: SpeechModel, hidden: Tensor, noise: Tensor, settings: Tensor, allowed: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = model.first_head(hidden)
        first = model.first_sampler(penalise(logits, self.seen, settings) + allowed, noise, settings)
        self.seen.index_fill_(0, first, True)
        return first, logits

    def _prefill(self, request: SpeechRequest) -> Tensor:
        self.talker_cache.reset()
        self.predictor_cache.reset()
        self.seen.zero_()
        ids = torch.tensor([request.prompt.text_ids, request.prompt.codec_ids], device=self.device)
        return self.model.talker.prefill(self.model.embed_prompt(*ids), self.talker_cache)

    def _sound(self, frames: list[Tensor], size: int, options: Options) -> AudioChunk:
        """A short last chunk is padded, so that it needs no graph of its own. The codec is causal, so this is exact."""
        codes = torch.stack(frames + frames[-1:] * (size - len(frames)))
        drawn = Readback(codes[: len(frames)])
        decoded = self._decode(options.steady_graph)(codes, self.codec_state)
        samples = Readback(decoded[: len(frames) * FRAME_SAMPLES]).wait().numpy()
        tokens = np.reshape(drawn.tokens(), (-1, CODEBOOKS))
        if not np.isfinite(samples).all():
            raise RunError("The audio is not finite: the codec's weights are damaged, or its values overflowed.")
        return AudioChunk(len(frames), samples.clip(-1, 1), tokens)
