"""The model's sizes, and the geometry of a stream."""

from __future__ import annotations

from dataclasses import dataclass

FPS = 16
CHANNELS = 16
BLOCK_LATENTS = 3
BLOCK_FRAMES = 12
MISSING_FRAMES = 3
"""A scene's first latent frame decodes to one picture, where every other decodes to four."""
WINDOW_BLOCKS = 4
"""The sink, two recent blocks and the current one."""
SIGMAS = tuple(5 * s / (1 + 4 * s) for s in (1.0, 0.75, 0.5, 0.25))
"""The noise levels that the checkpoints were distilled for: four even steps, with shift 5."""
EPS = 1e-6
PATCH, MIN_SIDE, MAX_SIDE, MAX_PIXELS = 16, 64, 1280, 1280 * 720
SIZES = ("832x480", "480x832", "640x368", "576x320")
"""The sizes on offer, which have AOTI packages. The checkpoints were trained at the first."""


@dataclass(frozen=True)
class VideoConfig:
    layers: int = 30
    width: int = 1536
    mlp_width: int = 8960
    heads: int = 12
    text_width: int = 4096
    text_tokens: int = 512
    picture: tuple[int, int] = (480, 832)
    """Height and width."""

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        return BLOCK_LATENTS, CHANNELS, self.picture[0] // 8, self.picture[1] // 8

    @property
    def grid(self) -> tuple[int, int, int]:
        """A block's tokens, over time, height and width."""
        return BLOCK_LATENTS, self.picture[0] // 16, self.picture[1] // 16

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]


FULL = VideoConfig()
TINY = VideoConfig(layers=2, width=96, mlp_width=160, heads=3, text_width=32, picture=(64, 96))
SEEDED = {"seeded": FULL, "seeded-1.7b": FULL, "seeded-tiny": TINY}
"""Video has one model size. It accepts `seeded-1.7b` because `serve --model` hands that name to every tab."""


def frames_in(blocks: int) -> int:
    return max(0, blocks * BLOCK_FRAMES - MISSING_FRAMES)
