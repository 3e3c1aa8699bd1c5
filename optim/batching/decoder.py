"""A decoder for rows of many streams at once, prompts and single steps alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optim import kernels
from optim.kernels.batched import PAGE, Page, Reads, ScaledRows
from optim.layers import rope
from optim.layers.decoder import Decoder
from optim.measure import tally
from optim.quantisation.weight_only import operands


class BatchedDecoder:
    """Runs the weights of `decoder`, which may be quantised. A row's result is the same in any company, bit for bit.

    So every sum is made by a kernel of ours, even if not `fused`: cuBLAS chooses its order by the number of rows.
    Fused, each add, activation and cache write is folded into a kernel beside it. With `fp8_activations`, the inputs
    of its linears, which must be FP8, are E4M3 too. Each row has a scale of its own.
    """

    def __init__(self, decoder: Decoder, capacity: int, *, fused: bool, fp8_activations: bool = False) -> None:
        config, like = decoder.config, decoder.norm.weight
        self.decoder, self.fused, self.fp8_activations = decoder, fused, fp8_activations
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
        run = kernels.for_tensor(x, "batched")
        return self._layers(
            x, lambda qkv, *rest: run.attend(qkv, caches, positions, *rest, packed=packed or not self.fused)
        )

    def paged(self, x: Tensor, shares: Tensor, tiles: Tensor) -> Tensor:
        """The same for rows whose caches are tables of pages, as `Reads` describes them."""
        run, reads = kernels.for_tensor(x, "batched"), self.reads(shares, tiles)
        return self._layers(x, lambda qkv, *rest: run.attend_pages(qkv, reads, *rest), tiles)

    def reads(self, shares: Tensor, tiles: Tensor) -> Reads:
        return Reads(shares, tiles, shares.new_zeros(len(shares), self.page.kv_heads, dtype=torch.int32))

    def _layers(self, x: Tensor, attend: Callable[..., Tensor], tiles: Tensor | None = None) -> Tensor:
        run, eps = kernels.for_tensor(x, "batched"), self.decoder.config.eps

        def multiply(rows: Tensor | ScaledRows, linear: Any, **how: bool) -> Tensor:
            if self.fp8_activations:
                tally.count("fp8_activations")
                rows = rows if isinstance(rows, ScaledRows) else run.quantise(rows)
            return run.matmul(rows, *operands(linear), tiles=tiles, **how)

        def project(rows: Tensor | ScaledRows, linear: Any, foldable: bool = True) -> Tensor:
            parts = multiply(rows, linear, parts=self.fused, foldable=foldable)
            return parts if self.fused else parts[:, None]

        def add_norm(parts: Tensor | None, residual: Tensor, norm: Any, last: bool = False) -> tuple[Any, Tensor]:
            if parts is not None and not self.fused:
                residual, parts = residual + parts[:, 0], None
            return run.add_norm(parts, residual, norm.weight, eps, quantised=self.fp8_activations and not last)

        delta = None
        layer: Any
        for index, layer in enumerate(self.decoder.layers):
            norms = (layer.q_norm.weight, layer.k_norm.weight) if self.decoder.config.qk_norm else None
            normed, x = add_norm(delta, x, layer.attention_norm)
            qkv = project(normed, layer.qkv, foldable=False)
            attended = attend(qkv, self.page, index, self.cos, self.sin, norms, eps)
            normed, x = add_norm(project(attended, layer.out), x, layer.mlp_norm)
            inner = multiply(normed, layer.gate_up, gated=self.fused)
            delta = project(inner if self.fused else run.swiglu(inner), layer.down)
            if self.fused:
                tally.count("fusion")
        return add_norm(delta, x, self.decoder.norm, last=True)[0]
