"""The frame loop: from prompt rows to frames of 16 codes, all on the device."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from optim import Graphed, Options, Sampling, Store, Variants
from optim.accelerator.prefill import Prefill
from optim.layers.sampling import FORCING, draw_noise, forcing_noise
from zerostream.workloads.readback import Readback
from zerostream.workloads.speech.config import CODEBOOKS, SpeechConfig
from zerostream.workloads.speech.model import SpeechNetwork
from zerostream.workloads.speech.request import CAPACITY
from zerostream.workloads.speech.text_feed import MIN_FRAMES, TextFeed
from zerostream.workloads.workspace import Workspace


@dataclass(frozen=True)
class Frame:
    codes: Tensor
    first_logits: Tensor
    rest_logits: Tensor


class FrameLoop:
    def __init__(self, config: SpeechConfig, model: SpeechNetwork, store: Store) -> None:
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

        self.text_row = self.padding.clone()
        """What the talker adds to the next frame that it is fed: a token of text, or padding."""
        self._workspace = Workspace(self.talker_cache, self.predictor_cache, self.seen, self.text_row)
        # The variant is an argument, so each gets its own graph.
        self._talk, self._predict = (
            Graphed(self.talk, "steady_graph"),
            Graphed(SpeechNetwork.predict, "predictor_graph"),
        )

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
        script: TextFeed | None = None,
    ) -> Generator[Frame, None, None]:
        """Frames after the prompt `rows` [T, H], up to the end token or `steps`. `forced` [steps, 16] dictates them.

        A `script` gives the text that goes in beside them, and says when the end token may be drawn.
        """
        model = self.variants[options]
        talk, predict = self._talk.under(options), self._predict.under(options)
        settings = rest_settings = (sampling if forced is None else FORCING).tensor(self.device)
        if script and script.request.predictor_sampling and forced is None:
            rest_settings = script.request.predictor_sampling.tensor(self.device)
        shape = (CODEBOOKS, self.config.talker_vocabulary)
        with self._workspace.lease() as take_turn:
            take_turn()
            self.predictor_cache.reset()
            self.seen.zero_()
            self.text_row.copy_(self.padding)
            hidden, codes, text_id = self._prefill(rows, options, model.talker), None, None
            for index in range(steps):
                take_turn()
                noise = draw_noise(shape, generator) if forced is None else forcing_noise(forced[index], shape[1])
                ends = script.may_end if script else may_end and index >= MIN_FRAMES
                allowed = self.audio_or_end if ends else self.audio_only
                if script and script.text_id != text_id:  # one at a time, as a product's rounding follows its size
                    text_id = script.text_id
                    self.text_row.copy_(
                        self.padding if text_id is None else self.model.embed_text(torch.tensor([text_id]))
                    )
                if codes is None:
                    first, first_logits = self._draw_first(model, hidden, noise[0], settings, allowed)
                else:
                    self.talker_cache.filled += 1
                    hidden, first, first_logits = talk(model, codes, noise[0], settings, allowed)
                # The predictor is queued before the host looks at the code, so the GPU never waits for it.
                drawn = Readback(first)
                rest_noise = noise[1:, : model.codebook_size]
                codes, rest_logits = predict(model, hidden, first, rest_noise, rest_settings, self.predictor_cache)
                if drawn.tokens() == [self.config.ids.eos]:
                    return
                yield Frame(codes, first_logits, rest_logits)

    def talk(
        self, model: SpeechNetwork, codes: Tensor, noise: Tensor, settings: Tensor, allowed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Feed the talker a frame; returns its hidden state, and the next frame's first code and logits."""
        row = model.lookup.sum(model.first_table, model.rest_tables, codes) + self.text_row
        hidden = model.talker.step(row, self.talker_cache)
        return hidden, *self._draw_first(model, hidden, noise, settings, allowed)

    def _draw_first(
        self, model: SpeechNetwork, hidden: Tensor, noise: Tensor, settings: Tensor, allowed: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, sampler = model.first_head(hidden), model.first_sampler
        first = sampler(sampler.apply_penalties(logits, self.seen, allowed, settings), noise, settings)
        self.seen.index_fill_(0, first, True)
        return first, logits
