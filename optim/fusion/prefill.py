"""A prompt under the `fusion` switch: the original linears, with one kernel for all that lies between two of them."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from optim import kernels
from optim.layers.decoder import PREFILL_BACKENDS, Decoder
from optim.layers.kv_cache import KVCache
from optim.measure import tally


def fused_prefill(decoder: Decoder, x: Tensor, cache: KVCache, length: Tensor) -> Tensor:
    """`decoder.prefill`, for a `decoder` that no transform has touched."""
    tally.count("fusion")
    run, eps, delta = kernels.for_tensor(x), decoder.config.eps, None
    layer: Any
    for layer, keys, values in zip(decoder.layers, cache.keys, cache.values, strict=True):
        norms = (layer.q_norm.weight, layer.k_norm.weight) if decoder.config.qk_norm else None
        normed, x = run.add_norm(delta, x, layer.attention_norm.weight, eps, centred=False)
        queries = run.rotary_prefill(layer.qkv(normed), keys, values, cache.cos, cache.sin, norms, eps).transpose(0, 1)
        with sdpa_kernel(PREFILL_BACKENDS):
            attended = F.scaled_dot_product_attention(
                queries[None], keys[None, :, : len(x)], values[None, :, : len(x)], is_causal=True, enable_gqa=True
            )
        delta = layer.out(attended[0].transpose(0, 1).flatten(1))
        normed, x = run.add_norm(delta, x, layer.mlp_norm.weight, eps, centred=False)
        gate, up = layer.gate_up(normed).chunk(2, dim=-1)
        delta = layer.down(F.silu(gate) * up)
    cache.position.copy_(length)
    return run.add_norm(delta, x, decoder.norm.weight, eps, centred=False)[0][length - 1]
