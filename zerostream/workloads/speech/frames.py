"""The frame loop: from prompt rows to frames of 16 codes, all on the device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from optim import Graphed, Options, Sampling, Store, Variants
from optim.layers.sampling import FORCING, draw_noise, forcing_noise
from zerostream.workloads.prefill import Prefill
from zerostream.workloads.readback import Readback
from zerostream.workloads.speech.config import CODEBOOKS, SpeechConfig
from zerostream.workloads.speech.model import SpeechModel
from zerostream.workloads.speech.request import CAPACITY

MIN_FRAMES = 2
"""The end token cannot be drawn before this many frames."""


@dataclass(frozen=True)
class Frame:
    codes: Tensor
    first_logits: Tensor
    rest_logits: Tensor


class FrameLoop:
    def __init__(self, config: SpeechConfig, model: SpeechModel, store: Store) -> None:
        self.config, self.model, self.device = config, model, model.first_table.device
        self.variants = Variants(model, store)
        self.talker_cache = model.talker.new_cache(CAPACITY)
        self.predictor_cache = model.predictor.new_cache(CODEBOOKS)
        self._prefill = Prefill(model.talker, self.talker_cache)
        self.padding = model.embed_text(torch.tensor([config.ids.text_pad], device=self.device))

        ids = torch.arange(config.talker_vocabulary, device=self.device)
        self.seen = torch.zeros_like(ids, dtype=torch.bool)
        self.audio_only = torch.where(ids < config.codec.codebook_size, 0.0, -torch.inf)
        self.audio_or_end = torch.where(ids == config.ids.eos, 0.0, self.audio_only)

        # Keyed on whether they are graphed. The variant is an argument, so each gets its own graph.
        self._talk = cache(lambda on: Graphed(self.talk, "steady_graph", enabled=on))
        self._predict = cache(lambda on: Graphed(SpeechModel.predict, "predictor_graph", enabled=on))

    def frames(
        self,
        rows: Tensor,
        options: Options,
        sampling: Sampling,
        generator: torch.Generator,
        steps: int,
        *,
        may_end: bool = True,
        forced: Tensor | None = None,
    ) -> Iterator[Frame]:
        """Frames after the prompt `rows` [T, H], up to the end token or `steps`. `forced` [steps, 16] dictates them."""
        model = self.variants[options]
        talk, predict = self._talk(options.steady_graph), self._predict(options.predictor_graph)
        settings = (sampling if forced is None else FORCING).tensor(self.device)
        shape = (CODEBOOKS, self.config.talker_vocabulary)

        self.predictor_cache.reset()
        self.seen.zero_()
        hidden, codes = self._prefill(rows, options, model.talker), None
        for index in range(steps):
            noise = draw_noise(shape, generator) if forced is None else forcing_noise(forced[index], shape[1])
            allowed = self.audio_or_end if may_end and index >= MIN_FRAMES else self.audio_only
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
        row = model.lookup.sum(model.first_table, model.rest_tables, codes) + self.padding
        hidden = model.talker.step(row, self.talker_cache)
        return hidden, *self._draw_first(model, hidden, noise, settings, allowed)

    def _draw_first(
        self, model: SpeechModel, hidden: Tensor, noise: Tensor, settings: Tensor, allowed: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, sampler = model.first_head(hidden), model.first_sampler
        first = sampler(sampler.apply_penalties(logits, self.seen, allowed, settings), noise, settings)
        self.seen.index_fill_(0, first, True)
        return first, logits
