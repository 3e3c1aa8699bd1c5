"""The transformer's two passes over one window, under a set of switches."""

from __future__ import annotations

import torch
from torch import Tensor

from optim import Graphed, Options, Store
from zerostream.workloads.video.config import SIGMAS
from zerostream.workloads.video.fused import variants
from zerostream.workloads.video.model import VideoModel
from zerostream.workloads.video.window import Window


class Context:
    """All that a pass reads besides its latent. It stays in place for the worker's life, so graphs stay valid."""

    def __init__(self, model: VideoModel, store: Store) -> None:
        config, like = model.config, model.denoiser.modulation
        self.model, self.variants = model, variants(model, store)
        self.window = Window(config, model.span, like)
        self.texts = like.new_zeros(2, config.layers, 2, config.heads, config.text_tokens, config.head_size)
        self.times = torch.tensor([1000 * sigma for sigma in SIGMAS], device=like.device)
        self._denoisers: dict[tuple[VideoModel, bool], Denoiser] = {}

    def prompt(self, encoded: Tensor) -> None:
        """Each weight set has its own keys and values for the prompt."""
        self.texts[0], self.texts[1] = self.model.denoiser.read(encoded), self.model.writer.read(encoded)

    def denoiser(self, options: Options) -> Denoiser:
        key = (self.variants[options], options.steady_graph)
        if key not in self._denoisers:
            self._denoisers[key] = Denoiser(self, *key)
        return self._denoisers[key]


class Denoiser:
    """They run eagerly while the window grows. Once it is full their shapes are fixed, and each is one graph."""

    def __init__(self, context: Context, model: VideoModel, graphs: bool) -> None:
        window = context.window
        self.window, self.times = window, context.times
        denoisers_text, writers_text = context.texts

        def denoise(latent: Tensor, time: Tensor, rotary: Tensor) -> Tensor:
            return model.denoiser.denoise(latent, time, rotary, denoisers_text, window)

        def write(latent: Tensor, rotary: Tensor) -> None:
            model.writer.write(latent, rotary, writers_text, window)

        self._denoise, self._write = Graphed(denoise, enabled=graphs), Graphed(write, enabled=graphs)

    def velocity(self, latent: Tensor, step: int) -> Tensor:
        denoise = self._denoise if self.window.full else self._denoise.step
        return denoise(latent, self.times[step], self.window.rotary)

    def commit(self, latent: Tensor) -> None:
        """Run the clean pass on a finished block, and move the window on."""
        write = self._write if self.window.full else self._write.step
        write(latent, self.window.rotary)
        self.window.advance()
