"""One static-shape decoder for Llama, Mistral, Qwen2 and Qwen3 weights. This is the baseline: plain PyTorch.

Shapes: T rows, H model width, D head width, C cache capacity. There is no batch dimension.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from optim.layers import rope
from optim.layers.kv_cache import KVCache

# cuDNN, the default on some GPUs, builds a plan for each new length, which costs more than a whole prefill.
PREFILL_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
"""The `model_type`s whose layers this decoder has."""

# Where each part of a layer comes from in a transformers checkpoint. Several sources are concatenated.
LAYER_SOURCES = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


@dataclass(frozen=True)
class DecoderConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float = 1e-6
    rope_theta: float = 1e6
    rope_scaling: Mapping[str, Any] | None = field(default=None, hash=False)
    qk_norm: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    qkv_bias: bool = False
    """Biases on Q, K and V alone, as in Qwen2. `attention_bias` puts one on the output too."""

    @classmethod
    def from_transformers(cls, config: Mapping[str, Any], *, qk_norm: bool | None = None) -> DecoderConfig:
        """Read a `config.json`. Raises ValueError, naming it, for any feature that this decoder lacks."""
        kind = config.get("model_type")
        scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
        windowed = config.get("sliding_window", 4096) if kind == "mistral" else config.get("use_sliding_window")
        if config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"The activation {config['hidden_act']!r} is not supported (only silu).")
        if windowed or set(config.get("layer_types") or ()) - {"full_attention"}:
            raise ValueError("Sliding-window attention is not supported.")
        if scaling.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            raise ValueError("Partial RoPE (partial_rotary_factor) is not supported.")
        heads = config["num_attention_heads"]
        read = cls(
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            eps=config.get("rms_norm_eps", 1e-6),
            rope_theta=scaling.get("rope_theta", config.get("rope_theta", 1e4)),
            rope_scaling=scaling,
            qk_norm=kind == "qwen3" if qk_norm is None else qk_norm,
            attention_bias=kind not in ("mistral", "qwen2") and bool(config.get("attention_bias")),
            mlp_bias=kind not in ("mistral", "qwen2", "qwen3") and bool(config.get("mlp_bias")),
            qkv_bias=kind == "qwen2",
        )
        read.frequencies()
        return read

    def frequencies(self) -> Tensor:
        return rope.frequencies(self.head_dim, self.rope_theta, self.rope_scaling)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise in float32, round to the activation type, and only then scale, as Llama and Qwen3 do."""
    return weight * F.rms_norm(x, x.shape[-1:], eps=eps)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def attend_cached(query: Tensor, keys: Tensor, values: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
    """Attend from `query` [heads, 1, D] to the cache up to `position`; returns [1, heads * D].

    A GPU needs fixed shapes, so it masks. With no mask, the position is read and the cache cut to it.
    """
    if mask is None:
        filled = position.item() + 1
        torch._check(filled >= 1)
        torch._check(filled <= keys.shape[1])
        keys, values = keys[:, :filled], values[:, :filled]
        grouped = query.reshape(len(keys), -1, query.shape[-1]).float() * query.shape[-1] ** -0.5
        return ((grouped @ keys.float().mT).softmax(-1) @ values.float()).to(query.dtype).reshape(1, -1)
    return F.scaled_dot_product_attention(query[None], keys[None], values[None], mask, enable_gqa=True).reshape(1, -1)


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.head_counts = (config.heads, config.kv_heads, config.kv_heads)
        self.attention_norm = RMSNorm(config.width, config.eps)
        biased = config.attention_bias or config.qkv_bias
        self.qkv = nn.Linear(config.width, sum(self.head_counts) * config.head_dim, biased)
        self.q_norm = RMSNorm(config.head_dim, config.eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.eps) if config.qk_norm else nn.Identity()
        self.out = nn.Linear(config.heads * config.head_dim, config.width, config.attention_bias)
        self.mlp_norm = RMSNorm(config.width, config.eps)
        self.gate_up = nn.Linear(config.width, 2 * config.mlp_width, config.mlp_bias)
        self.down = nn.Linear(config.mlp_width, config.width, config.mlp_bias)

    def forward(
        self, x: Tensor, keys: Tensor, values: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None
    ) -> Tensor:
        """One row `x` [1, H] at `position`. Writes its key and value into the cache [kv_heads, C, D]."""
        query, key, value = self._project(x, cos, sin)
        keys.index_copy_(1, position, key)
        values.index_copy_(1, position, value)
        return self._mix(x, attend_cached(query, keys, values, position, mask))

    def prefill(self, x: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The first rows `x` [T, H] of a stream."""
        query, key, value = self._project(x, cos, sin)
        keys[:, : len(x)] = key
        values[:, : len(x)] = value
        attended = F.scaled_dot_product_attention(query[None], key[None], value[None], is_causal=True, enable_gqa=True)
        return self._mix(x, attended[0].transpose(0, 1).flatten(1))

    def _project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(x)).view(len(x), sum(self.head_counts), -1).transpose(0, 1)
        query, key, value = heads.split(self.head_counts)
        return rope.rotate(self.q_norm(query), cos, sin), rope.rotate(self.k_norm(key), cos, sin), value

    def _mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    """The layers and the final norm: embeddings in, hidden states out."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.eps)

    def new_cache(self, capacity: int) -> KVCache:
        return KVCache(self.config, capacity, self.norm.weight.device, self.norm.weight.dtype)

    def prefill(self, x: Tensor, cache: KVCache, length: Tensor | None = None) -> Tensor:
        """Start a stream with the rows `x` [T, H]; returns the last row's hidden state [1, H].

        With `length` [1], only that many rows count and the rest is padding, which lets one graph serve many prompts.
        Fused and compiled layers know only the one-row step, so they take the rows in turn.
        Give a long prompt to the original model: every variant can go on from its cache.
        """
        if not all(isinstance(layer, DecoderLayer) for layer in self.layers):
            if length is not None:
                raise ValueError("Only the original model takes a padded prompt.")
            cache.position.zero_()
            return [self.step(row, cache) for row in x.split(1)][-1]
        cos, sin = cache.cos[: len(x)], cache.sin[: len(x)]
        with sdpa_kernel(PREFILL_BACKENDS):
            for layer, keys, values in zip(self.layers, cache.keys, cache.values, strict=True):
                x = layer.prefill(x, keys, values, cos, sin)  # type: ignore[operator]
        if length is None:
            cache.position.fill_(len(x))
            return self.norm(x[-1:])
        cache.position.copy_(length)
        return self.norm(x[length - 1])

    def step(self, x: Tensor, cache: KVCache) -> Tensor:
        """Feed one row `x` [1, H] and advance the cache. On a GPU nothing here depends on a host value."""
        position = cache.position
        cos, sin = cache.cos[position], cache.sin[position]
        mask = (
            torch.where(cache.slots <= position, 0.0, -torch.inf).to(x.dtype).view(1, 1, 1, -1) if x.is_cuda else None
        )
        for layer, keys, values in zip(self.layers, cache.keys, cache.values, strict=True):
            x = layer(x, keys, values, position, cos, sin, mask)
        position += 1
        return self.norm(x)

    def checkpoint_layout(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """For each parameter, the names and shapes of the transformers tensors that are concatenated into it."""
        config = self.config
        rows = {
            "qkv": [count * config.head_dim for count in (config.heads, config.kv_heads, config.kv_heads)],
            "gate_up": [config.mlp_width] * 2,
        }
        layout = {"norm.weight": {"norm.weight": tuple(self.norm.weight.shape)}}
        for name, parameter in self.layers.named_parameters():
            index, part, leaf = name.split(".")
            layout[f"layers.{name}"] = {
                f"layers.{index}.{source}.{leaf}": (count, *parameter.shape[1:])
                for source, count in zip(LAYER_SOURCES[part], rows.get(part, [len(parameter)]), strict=True)
            }
        return layout
