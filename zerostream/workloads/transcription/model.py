"""Whisper: its encoder, and a decoder with fixed shapes that takes one token at a time.

The decoder's LayerNorms become RMSNorms, which the library's kernels have, and nothing changes but the rounding:
all that is added to the residual stream is centred beforehand, and each norm's bias moves into the linear after it.

Shapes: H model width, D head width, A positions of audio in a window.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from optim import DecoderConfig, KVCache
from optim.layers.decoder import PREFILL_BACKENDS, RMSNorm, attend_cached

AddNorm = Callable[[Tensor, Tensor | None, nn.LayerNorm], tuple[Tensor, Tensor]]


class WhisperLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        own, cross = stock.self_attn, stock.encoder_attn
        self.attention_norm, self.qkv = _normed(stock.self_attn_layer_norm, own.q_proj, own.k_proj, own.v_proj)
        self.cross_norm, self.cross_q = _normed(stock.encoder_attn_layer_norm, cross.q_proj)
        self.mlp_norm, self.up = _normed(stock.final_layer_norm, stock.fc1)
        self.out, self.cross_out, self.down = map(_centred, (own.out_proj, cross.out_proj, stock.fc2))

    def forward(
        self, x: Tensor, keys: Tensor, values: Tensor, audio: Tensor, position: Tensor, mask: Tensor | None
    ) -> Tensor:
        """One row `x` [1, H] at `position`. Writes its key and value into the cache."""
        query, key, value = self.qkv(self.attention_norm(x)).view(3, len(keys), 1, -1)
        keys.index_copy_(1, position, key)
        values.index_copy_(1, position, value)
        x = x + self.out(attend_cached(query, keys, values, position, mask))
        x = x + self.cross_out(attend_audio(self.cross_q(self.cross_norm(x)), audio))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def attend_audio(query: Tensor, audio: Tensor) -> Tensor:
    """From `query` [1, H] to the keys and values in `audio` [2, heads, A, D]."""
    return F.scaled_dot_product_attention(query.view(1, audio.shape[1], 1, -1), audio[:1], audio[1:]).reshape(1, -1)


class TextDecoder(nn.Module):
    """Its numbered linears are those that meet one row a token, which is where 8-bit weights pay."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        config, decoder = stock.config, stock.model.decoder
        width, heads = config.d_model, config.decoder_attention_heads
        self.config = DecoderConfig(config.decoder_layers, width, config.decoder_ffn_dim, heads, heads, width // heads)
        self.table, self.positions = decoder.embed_tokens.weight, decoder.embed_positions.weight
        self.layers = nn.ModuleList(map(WhisperLayer, decoder.layers))
        self.norm = decoder.layer_norm
        self.head = None if config.tie_word_embeddings else stock.proj_out.weight

    def new_cache(self) -> KVCache:
        cache = KVCache(self.config, len(self.positions), self.table.device, self.table.dtype)
        cache.cos.fill_(1)  # positions are learnt, so the attention kernel's RoPE must turn nothing
        cache.sin.zero_()
        return cache

    def step(self, token: Tensor, cache: KVCache, audio: Tensor) -> Tensor:
        """Feed `token` [1] and advance the cache; returns the logits [1, V]."""
        x = self.table[token] + self.positions[cache.position]
        with sdpa_kernel(PREFILL_BACKENDS):
            x = self.through_layers(x - x.mean(), cache, audio)
        cache.position += 1
        return self.score(self.norm(x), self.table if self.head is None else self.head)

    def through_layers(self, x: Tensor, cache: KVCache, audio: Tensor) -> Tensor:
        mask = (cache.slots <= cache.position).to(x.dtype).log().view(1, 1, 1, -1) if x.is_cuda else None
        for layer, *state in zip(self.layers, cache.keys, cache.values, audio, strict=True):
            x = layer(x, *state, cache.position, mask)
        return x

    def score(self, x: Tensor, head: Tensor) -> Tensor:
        return F.linear(x, head)

    def attention(self, tokens: Tensor, audio: Tensor, heads: Mapping[int, Tensor]) -> Iterator[Tensor]:
        """Feed all of `tokens` at once. Yields where each layer's `heads` look in the audio: [heads, tokens, A]."""
        x = self.table[tokens] + self.positions[: len(tokens)]
        x, shape = x - x.mean(1, keepdim=True), (1, len(tokens), -1, self.config.head_dim)
        layer: Any
        for index, layer in enumerate(self.layers[: max(heads) + 1]):
            query, keys, values = layer.qkv(layer.attention_norm(x)).view(shape).transpose(1, 2).chunk(3, 1)
            x = x + layer.out(_attend(query, keys, values, is_causal=True))
            query, (keys, values) = layer.cross_q(layer.cross_norm(x)).view(shape).transpose(1, 2), audio[index]
            if (chosen := heads.get(index)) is not None:
                yield (query[0, chosen].float() * shape[-1] ** -0.5 @ keys[chosen].float().mT).softmax(-1)
            if index < max(heads):
                x = x + layer.cross_out(_attend(query, keys[None], values[None]))
                x = x + layer.down(F.gelu(layer.up(layer.mlp_norm(x))))


class WhisperEncoderLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        own, self.attention_norm, self.mlp_norm = stock.self_attn, stock.self_attn_layer_norm, stock.final_layer_norm
        self.qkv, self.head_dim = _linear(*_joined(own.q_proj, own.k_proj, own.v_proj)), own.head_dim
        self.out, self.up, self.down = own.out_proj, stock.fc1, stock.fc2

    def forward(self, x: Tensor, delta: Tensor | None, add_norm: AddNorm) -> tuple[Tensor, Tensor]:
        """`delta` is still to be added to `x`, so that the addition can share a kernel with the next norm."""
        x, normed = add_norm(x, delta, self.attention_norm)
        qkv = self.qkv(normed).view(1, len(x), -1, self.head_dim).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*qkv.chunk(3, 1))[0].transpose(0, 1).flatten(1)
        x, normed = add_norm(x, self.out(attended), self.mlp_norm)
        return x, self.down(F.gelu(self.up(normed)))


def add_norm(x: Tensor, delta: Tensor | None, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    x = x if delta is None else x + delta
    return x, norm(x)


class WhisperEncoder(nn.Module):
    """It takes one window at a time, which fills a GPU, so its result cannot depend on any other."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.first, self.second, self.positions = stock.conv1, stock.conv2, stock.embed_positions.weight
        self.layers, self.norm = nn.ModuleList(map(WhisperEncoderLayer, stock.layers)), stock.layer_norm

    def forward(self, features: Tensor, add_norm: AddNorm) -> Tensor:
        """[A, H], from [bands, frames]."""
        x = F.gelu(self.second(F.gelu(self.first(features[None]))))[0]
        x, delta = self.positions + x.T.contiguous(), None
        for layer in self.layers:
            x, delta = layer(x, delta, add_norm)
        return add_norm(x, delta, self.norm)[1]


class Whisper(nn.Module):
    """Made from a `WhisperForConditionalGeneration`. `alignment_heads` are by layer."""

    def __init__(self, stock: Any, alignment_heads: Mapping[int, Sequence[int]]) -> None:
        super().__init__()
        self.encoder, self.decoder = WhisperEncoder(stock.model.encoder), TextDecoder(stock)
        self.alignment_heads, self.bands = alignment_heads, stock.config.num_mel_bins
        crossing = [layer.encoder_attn for layer in stock.model.decoder.layers]
        self.project = _linear(*_joined(*(part for each in crossing for part in (each.k_proj, each.v_proj))))
        self.requires_grad_(False).eval()

    def new_audio(self) -> Tensor:
        """Room for every layer's keys and values of one window: [layers, 2, heads, A, D]."""
        config, positions = self.decoder.config, len(self.encoder.positions)
        return self.decoder.table.new_empty(config.layers, 2, config.heads, positions, config.head_dim)

    def encode(self, features: Tensor, add_norm: AddNorm = add_norm) -> Tensor:
        """The content of `new_audio`, for one window's `features` [mels, frames]."""
        config, hidden = self.decoder.config, self.encoder(features, add_norm)
        return self.project(hidden).view(len(hidden), config.layers, 2, config.heads, -1).permute(1, 2, 3, 0, 4)


def _attend(query: Tensor, keys: Tensor, values: Tensor, is_causal: bool = False) -> Tensor:
    """[rows, H], from three of [1, heads, rows, D]."""
    with sdpa_kernel(PREFILL_BACKENDS):
        return F.scaled_dot_product_attention(query, keys, values, is_causal=is_causal)[0].transpose(0, 1).flatten(1)


def _normed(norm: nn.LayerNorm, *linears: nn.Linear) -> tuple[RMSNorm, nn.Linear]:
    weight, bias = _joined(*linears)
    scaling = RMSNorm(len(norm.weight), norm.eps)
    scaling.weight = norm.weight
    return scaling, _linear(weight, bias + weight.float() @ norm.bias.float())


def _centred(linear: nn.Linear) -> nn.Linear:
    weight, bias = linear.weight.float(), linear.bias.float()
    return _linear(weight - weight.mean(0), bias - bias.mean())


def _joined(*linears: nn.Linear) -> tuple[Tensor, Tensor]:
    biases = [torch.zeros(each.out_features) if each.bias is None else each.bias.float() for each in linears]
    return torch.cat([each.weight for each in linears]), torch.cat(biases)


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(bias)
    return linear
