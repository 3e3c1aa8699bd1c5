"""A language model: a table, the shared decoder and a head."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from optim import Decoder, DecoderConfig, Sampler, Sampling
from optim.layers.embeddings import Lookup
from zerostream.weights.checkpoints import Layout, nested

MAX_CAPACITY = 131_072
SINGLE_CAPACITY = 4096
"""The single path's, whose cache is all there from the start. Also that of a model that names no context."""


@dataclass(frozen=True)
class TextConfig:
    decoder: DecoderConfig
    vocabulary: int
    tied: bool = True
    capacity: int = 32_768
    """Tokens in the prompt and the reply together."""
    end_tokens: tuple[int, ...] = (2,)
    sampling: Sampling = Sampling(temperature=0.7, top_k=50, top_p=0.9)  # noqa: RUF009


SEEDED = {
    # The shapes of SmolLM2-135M, and of Qwen3-1.7B and 8B.
    "seeded": TextConfig(DecoderConfig(30, 576, 1536, 9, 3, 64, eps=1e-5, rope_theta=1e5, qk_norm=False), 49152),
    "seeded-1.7b": TextConfig(DecoderConfig(28, 2048, 6144, 16, 8, 128), 151936),
    "seeded-8b": TextConfig(DecoderConfig(36, 4096, 12288, 32, 8, 128), 151936, tied=False),
    "seeded-tiny": TextConfig(DecoderConfig(2, 64, 96, 4, 2, 16), 2048, tied=False),
}


class TextNetwork(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        shape = (config.vocabulary, config.decoder.width)
        self.table = nn.Parameter(torch.empty(shape))
        self.decoder = Decoder(config.decoder)
        self.head = None if config.tied else nn.Parameter(torch.empty(shape))
        self.lookup, self.sampler = Lookup(), Sampler(config.vocabulary)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lookup.score(self.table if self.head is None else self.head, hidden)

    def checkpoint_layout(self) -> Layout:
        shape = tuple(self.table.shape)
        return {
            "table": {"model.embed_tokens.weight": shape},
            **nested(self.decoder.checkpoint_layout(), "decoder", "model"),
            **({} if self.head is None else {"head": {"lm_head.weight": shape}}),
        }
