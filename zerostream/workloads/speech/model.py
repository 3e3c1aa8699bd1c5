"""The talker, which draws a frame's first code, and the predictor, which draws the other 15."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import Decoder, KVCache, Sampler
from optim.layers.embeddings import Lookup, RowLinear, sum_rows
from zerostream.weights.checkpoints import Layout, nested, renamed
from zerostream.workloads.speech.config import CODEBOOKS, SpeechConfig
from zerostream.workloads.speech.prompt import SILENT

PUBLISHED_NAMES = {
    "text_table": "talker.model.text_embedding.weight",
    "text_in": "talker.text_projection.linear_fc1",
    "text_out": "talker.text_projection.linear_fc2",
    "first_table": "talker.model.codec_embedding.weight",
    "first_head": "talker.codec_head",
    "rest_heads": "talker.code_predictor.lm_head",
    "to_predictor": "talker.code_predictor.small_to_mtp_projection",
}


class SpeechNetwork(nn.Module):
    """Tables are read by indexing, which tolerates the sampler's INVALID token where `nn.Embedding` would not."""

    stays_on_host = ("text_table",)
    """It is a third of the weights, and a request reads a few of its rows."""

    def __init__(self, config: SpeechConfig) -> None:
        super().__init__()
        width, inner, self.codebook_size = config.talker.width, config.predictor.width, config.codec.codebook_size
        self.first_table = nn.Parameter(torch.empty(config.talker_vocabulary, width))
        self.text_table = nn.Parameter(torch.empty(config.text_vocabulary, config.text_width))
        self.text_in = nn.Linear(config.text_width, config.text_width)
        self.text_out = nn.Linear(config.text_width, width)

        self.talker = Decoder(config.talker)
        self.first_head = RowLinear(width, config.talker_vocabulary, bias=False)
        self.first_sampler = Sampler(config.talker_vocabulary)

        # The 15 tables, end to end.
        self.rest_tables = nn.Parameter(torch.empty((CODEBOOKS - 1) * self.codebook_size, width))
        self.lookup = Lookup()
        self.to_predictor = nn.Identity() if width == inner else RowLinear(width, inner)
        self.predictor = Decoder(config.predictor)
        self.rest_heads = nn.ModuleList(RowLinear(inner, self.codebook_size, bias=False) for _ in range(CODEBOOKS - 1))
        self.rest_sampler = Sampler(self.codebook_size)

    def embed_text(self, ids: Tensor) -> Tensor:
        rows = self.text_table.index_select(0, ids.cpu()).to(self.first_table, non_blocking=True)
        return self.text_out(F.silu(self.text_in(rows)))

    def embed_prompt(self, text_ids: Tensor, codec_ids: Tensor) -> Tensor:
        """Each row [T, H] is a text vector plus, unless its id is SILENT, a codec vector."""
        return self.embed_text(text_ids) + self.first_table[codec_ids] * (codec_ids != SILENT)[:, None]

    def embed_frames(self, codes: Tensor) -> Tensor:
        """`codes` [F, 16] to the talker's input [F, H]."""
        return sum_rows(self.first_table, self.rest_tables, codes)

    def predict(
        self, hidden: Tensor, first: Tensor, noise: Tensor, settings: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        """From the talker's `hidden` [1, H] and `first` code [1], a frame's codes [16] and logits [15, V]."""
        tables = self.rest_tables.split(self.codebook_size)
        codes, logits = [first], []
        for index, head in enumerate(self.rest_heads):
            if index == 0:
                rows = torch.cat((hidden, self.lookup(self.first_table, first)))
                state = self.predictor.prefill(self.to_predictor(rows), cache)
            else:
                state = self.predictor.step(self.to_predictor(self.lookup(tables[index - 1], codes[-1])), cache)
            logits.append(head(state))
            codes.append(self.rest_sampler(logits[-1], noise[index], settings))
        return torch.cat(codes), torch.cat(logits)

    def checkpoint_layout(self) -> Layout:
        def published(name: str) -> str:
            part, dot, leaf = name.partition(".")
            return PUBLISHED_NAMES.get(part, part) + dot + leaf

        table = "talker.code_predictor.model.codec_embedding.{}.weight"
        shape = (self.codebook_size, self.rest_tables.shape[1])
        return {
            **renamed(self, published),
            **nested(self.talker.checkpoint_layout(), "talker", "talker.model"),
            **nested(self.predictor.checkpoint_layout(), "predictor", "talker.code_predictor.model"),
            "rest_tables": {table.format(index): shape for index in range(CODEBOOKS - 1)},
        }
