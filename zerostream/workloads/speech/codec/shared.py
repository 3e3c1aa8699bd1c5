"""One codec for all the models that have the same one, on the host and on each device."""

from __future__ import annotations

import filecmp
import threading
from functools import partial
from pathlib import Path
from typing import Any

import torch

from optim import Variants
from optim.cache import Cache
from optim.measure import tally
from zerostream.weights import seeded
from zerostream.weights.checkpoints import Weights, fill, placed
from zerostream.workloads.speech.cloning import code_encoder
from zerostream.workloads.speech.cloning.code_encoder import CodeEncoder
from zerostream.workloads.speech.codec.fused import codec_variants
from zerostream.workloads.speech.codec.model import UNUSED_TENSORS, Codec
from zerostream.workloads.speech.config import CodeEncoderConfig, SpeechConfig

_seeded_tensor = partial(seeded.tensor, dtype=torch.float32)


class SharedCodec:
    """From `folder`, or seeded if there is none. It stays in float32: BF16 weights alone would add audible noise."""

    def __init__(self, config: SpeechConfig, folder: Path | None, published: bool) -> None:
        self.config, self.folder, self.published = config.codec, folder, published
        self._weights = Weights(folder) if folder else None
        self.seeded = self._weights is None or self._weights.seeded
        with torch.device("meta"):
            self.decoder = Codec(config.codec)
        self._fill(self.decoder, UNUSED_TENSORS)
        self._encoders: Cache[CodeEncoderConfig, CodeEncoder] = Cache()
        self._placed: Cache[torch.device, Variants[Any]] = Cache("upload")

    def encoder(self, config: CodeEncoderConfig) -> CodeEncoder:
        def build() -> CodeEncoder:
            with torch.device("meta"):
                encoder = CodeEncoder(config)
            self._fill(encoder, code_encoder.UNUSED_TENSORS)
            return encoder.float()

        return self._encoders.get(config, build)

    def on(self, device: torch.device) -> tuple[Codec, tally.Cost]:
        """The decoder there, and what putting it there cost."""
        return self.variants(device).original, self._placed.cost(device) or tally.Cost("upload")

    def variants(self, device: torch.device) -> Variants[Any]:
        """The fused form has its own copy of the weights, so that is shared too."""
        return self._placed.get(device, lambda: codec_variants(placed(self.decoder, device, torch.float32)))

    def _fill(self, module: Codec | CodeEncoder, unused: str) -> None:
        if self._weights is None:
            fill(module, module.checkpoint_layout(), _seeded_tensor)
        else:
            self._weights.fill(module, module.checkpoint_layout(), unused)


class Codecs:
    """The codecs loaded so far. A fine-tuned checkpoint may have its own, so folders are compared byte for byte."""

    def __init__(self) -> None:
        self._loaded: list[SharedCodec] = []
        self._loading = threading.Lock()  # two first requests may ask at once

    def published(self) -> SharedCodec | None:
        """The one that every pinned checkpoint has, which need not be downloaded twice."""
        return next((codec for codec in self._loaded if codec.published), None)

    def get(self, config: SpeechConfig, folder: Path | None, published: bool = False) -> SharedCodec:
        with self._loading:
            for codec in self._loaded:
                if codec.config == config.codec and _same_weights(codec.folder, folder):
                    return codec
            self._loaded.append(SharedCodec(config, folder, published))
            return self._loaded[-1]


def _same_weights(one: Path | None, other: Path | None) -> bool:
    if one is None or other is None:
        return one is other
    return bool(filecmp.cmpfiles(one, other, ["model.safetensors"], shallow=False)[0])
