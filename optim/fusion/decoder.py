"""`optim.Decoder` under the `fusion` switch: a layer as five kernels, and sampling as one.

No residual add or norm is left as a kernel of its own. Each add ends the projection before it and each norm
begins the projection after it, across the layer boundary too:

    norm + QKV | Q/K norm + RoPE + cache write + attention | O + add | norm + gate/up + SiLU | down + add

Over a long cache, attention is split across programs, and a sixth kernel merges their parts.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from optim import kernels
from optim.clone import clone
from optim.fusion.verify import noise, verify
from optim.layers.decoder import Decoder, DecoderLayer, RMSNorm
from optim.layers.embeddings import Lookup, RowLinear
from optim.layers.kv_cache import KVCache
from optim.layers.sampling import Sampler
from optim.measure import tally
from optim.quantisation.weight_only import operands


class FusedLayer(nn.Module):
    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = layer.attention_norm, layer.mlp_norm
        self.q_norm, self.k_norm = layer.q_norm, layer.k_norm
        self.qkv, self.out, self.gate_up, self.down = layer.qkv, layer.out, layer.gate_up, layer.down
        self.eps = layer.attention_norm.eps

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tally.count("fusion")
        run, eps = kernels.for_tensor(x), self.eps
        norms = (self.q_norm.weight, self.k_norm.weight) if isinstance(self.q_norm, RMSNorm) else None
        qkv = run.matvec(x, *operands(self.qkv), norm=self.attention_norm.weight, eps=eps)
        attended = run.attend(qkv, keys, values, position, cos, sin, norms, eps)
        x = run.matvec(attended, *operands(self.out), residual=x)
        inner = run.matvec(x, *operands(self.gate_up), norm=self.mlp_norm.weight, eps=eps, gated=True)
        return run.matvec(inner, *operands(self.down), residual=x)


class FusedDecoder(Decoder):
    def __init__(self, decoder: Decoder) -> None:
        nn.Module.__init__(self)
        self.config, self.norm = decoder.config, decoder.norm
        self.layers = nn.ModuleList(FusedLayer(layer) for layer in decoder.layers)  # type: ignore[arg-type]

    def step(self, x: Tensor, cache: KVCache) -> Tensor:
        x = x.contiguous()
        for layer, keys, values in zip(self.layers, cache.keys, cache.values, strict=True):
            x = layer(x, keys, values, cache.position, cache.cos, cache.sin)
        return kernels.for_tensor(x).final_norm(x, self.norm.weight, self.norm.eps, cache.position)


class FusedSampler(Sampler):
    def forward(self, logits: Tensor, noise: Tensor, settings: Tensor) -> Tensor:
        return kernels.for_tensor(logits).sample(logits, noise, settings)

    def apply_penalties(self, logits: Tensor, seen: Tensor, bias: Tensor, settings: Tensor) -> Tensor:
        return kernels.for_tensor(logits).apply_penalties(logits, seen, bias, settings)


class FusedRowLinear(nn.Module):
    def __init__(self, linear: RowLinear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return kernels.for_tensor(x).matvec(x, self.weight, None, self.bias)


class FusedLookup(Lookup):
    def forward(self, table: Tensor, token: Tensor) -> Tensor:
        return kernels.for_tensor(table).lookup(table, token)

    def score(self, table: Tensor, x: Tensor) -> Tensor:
        return kernels.for_tensor(table).matvec(x.contiguous(), table)

    def sum(self, first: Tensor, rest: Tensor, tokens: Tensor) -> Tensor:
        return kernels.for_tensor(first).sum_rows(first, rest, tokens)


def fused_part(name: str, module: nn.Module) -> nn.Module | None:
    """The fused form of a `Decoder`, or of a small part between its steps, for `clone`."""
    if type(module) is RowLinear:
        return FusedRowLinear(module)
    if type(module) is Lookup:
        return FusedLookup()
    if type(module) is Sampler:
        return FusedSampler(module.vocabulary)
    if type(module) is not Decoder:
        return None
    if strangers := {type(layer).__name__ for layer in module.layers if type(layer) is not DecoderLayer}:
        raise ValueError(f"fuse cannot rewrite a {strangers.pop()}: apply it once, and before aoti.")
    _check_first_layer(module)
    return FusedDecoder(module)


@torch.no_grad()
def _check_first_layer(decoder: Decoder) -> None:
    """Run a few random rows through both forms. The layers are alike, so the first stands for all."""
    plain = clone(decoder)
    plain.config, plain.layers = replace(decoder.config, layers=1), decoder.layers[:1]
    rows = noise(3, plain.config.width).to(decoder.norm.weight)
    outputs = []
    with tally.aside():
        for form in (plain, FusedDecoder(plain)):
            cache = plain.new_cache(16)
            plain.prefill(rows[:2] * 0.1, cache)
            outputs.append(form.step(rows[2:] * 0.1, cache))
    verify(outputs[1], outputs[0])
