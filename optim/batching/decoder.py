"""A decoder for rows of many streams at once, prompts and single steps alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from optim import kernels
from optim.kernels.batched import Page
from optim.layers import rope
from optim.layers.decoder import Decoder
from optim.measure import tally
from optim.quantisation.weight_only import operands

PAGE = 64


class BatchedDecoder:
    """Runs the weights of `decoder`, which may be quantised. A row's result is the same in any company, bit for bit.

    So every sum is made by a kernel of ours, even if not `fused`: cuBLAS chooses its order by the number of rows.
    Fused, each add, activation and cache write is folded into a kernel beside it.
    """

    def __init__(self, decoder: Decoder, capacity: int, *, fused: bool) -> None:
        config, like = decoder.config, decoder.norm.weight
        self.decoder, self.fused = decoder, fused
        self.page = Page(config.layers, 2, config.kv_heads, 16 if capacity <= 16 else PAGE, config.head_dim)
        positions = torch.arange(capacity, device=like.device)
        self.cos, self.sin = rope.angles(positions, config.frequencies().to(like.device), like.dtype)

    def new_cache(self, positions: int) -> Tensor:
        """One stream's keys and values. Nothing in it is read before it is written, and a copy may be longer."""
        return self.cos.new_empty(-(-positions // self.page.positions), *self.page)

    def __call__(self, x: Tensor, caches: Tensor, positions: Tensor, *, packed: bool = True) -> Tensor:
        """The hidden states of `x` [rows, H]. Each row has the address of its stream's cache, and its position there.

        Rows at position -1 are padding. Unless `packed`, no two rows belong to one stream.
        """
        run, eps = kernels.for_tensor(x, "batched"), self.decoder.config.eps

        def project(rows: Tensor, linear: Any) -> Tensor:
            parts = run.matmul(rows, *operands(linear), parts=self.fused)
            return parts if self.fused else parts[:, None]

        def add_norm(parts: Tensor | None, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
            if parts is not None and not self.fused:
                residual, parts = residual + parts[:, 0], None
            return run.add_norm(parts, residual, norm.weight, eps)

        delta = None
        layer: Any
        for index, layer in enumerate(self.decoder.layers):
            norms = (layer.q_norm.weight, layer.k_norm.weight) if self.decoder.config.qk_norm else None
            normed, x = add_norm(delta, x, layer.attention_norm)
            where = (caches, positions, self.page, index, self.cos, self.sin)
            attended = run.attend(project(normed, layer.qkv), *where, norms, eps, packed=packed or not self.fused)
            normed, x = add_norm(project(attended, layer.out), x, layer.mlp_norm)
            inner = run.matmul(normed, *operands(layer.gate_up), gated=self.fused)
            delta = project(inner if self.fused else run.swiglu(inner), layer.down)
            if self.fused:
                tally.count("fusion")
        return add_norm(delta, x, self.decoder.norm)[0]
