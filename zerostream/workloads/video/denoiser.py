"""The transformer's two passes over one window, under a set of switches."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from optim import Graphed, Options, Store
from optim.cache import Cache
from zerostream.workloads.video.config import SIGMAS
from zerostream.workloads.video.fused import FusedLayers, variants
from zerostream.workloads.video.memory import Forms
from zerostream.workloads.video.model import VideoNetwork
from zerostream.workloads.video.window import Window


class Conditioning:
    """All that a session's passes read besides their latent. It stays in place, so its graphs serve the next too."""

    def __init__(
        self, model: VideoNetwork, store: Store, forms: Forms | None = None, picture: tuple[int, int] | None = None
    ) -> None:
        config, like = replace(model.config, picture=picture or model.config.picture), model.denoiser.modulation
        self.variants = forms or variants(model, store)
        self.window = Window(config, model.span, like)
        self.texts = like.new_zeros(2, config.layers, 2, config.heads, config.text_tokens, config.head_size)
        self.generator = torch.Generator(like.device)
        self.times = torch.tensor([1000 * sigma for sigma in SIGMAS], device=like.device)
        self._denoisers: Cache[tuple[VideoNetwork, bool], Denoiser] = Cache("transform")

    @property
    def model(self) -> VideoNetwork:
        return self.variants[Options()]

    def prompt(self, encoded: Tensor, options: Options | None = None) -> None:
        """Each weight set has its own keys and values for the prompt, which is followed by rows of zeros."""
        model = self.variants[options or Options()]
        self.texts[0], self.texts[1] = model.denoiser.read(encoded), model.writer.read(encoded)
        self.window.prompt_rows.copy_((encoded.any(1) * torch.arange(1, len(encoded) + 1, device=encoded.device)).max())

    def denoiser(self, options: Options) -> Denoiser:
        key = (self.variants[options], options.steady_graph)
        return self._denoisers.get(key, lambda: Denoiser(self, *key))

    passes = denoiser  # its released name

    def new_scene(self, seed: int) -> None:
        self.window.move_to(0)
        self.generator.manual_seed(seed)

    def noise(self) -> Tensor:
        return torch.randn(self.window.config.latent_shape, generator=self.generator, device=self.generator.device)

    def denoise(self, denoiser: Denoiser, latent: Tensor, step: int) -> Tensor:
        """Predict the clean latent and, except at the last step, noise it again to the next level."""
        clean = latent - SIGMAS[step] * denoiser.velocity(latent, step)
        return clean.lerp(self.noise(), SIGMAS[step + 1]) if step + 1 < len(SIGMAS) else clean


class Denoiser:
    """They run eagerly while the window grows. Once it is full their shapes are fixed, and each is one graph."""

    def __init__(self, context: Conditioning, model: VideoNetwork, graphs: bool) -> None:
        window = context.window
        self.window, self.times = window, context.times
        self._fused = isinstance(model.denoiser.layers, FusedLayers)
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
        self.window.advance(self._fused)
