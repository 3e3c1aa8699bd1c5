"""Whisper under the `fusion` switch. Each of the encoder's additions shares a kernel with the norm after it.

The decoder runs on the library's one-row kernels:
norm + QKV | cache write + attention | O + add | norm + Q | attention to the audio | O + add | norm + up | GELU |
down + add
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import KVCache, hardware, kernels
from optim.clone import clone
from optim.fusion.verify import noise, verify
from optim.kernels.dit.reference import Product
from optim.measure import tally
from optim.quantisation.weight_only import operands
from zerostream.workloads.transcription.model import TextDecoder, WhisperLayer, attend_audio


def fused_add_norm(x: Tensor, delta: Tensor | None, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    product = None if delta is None else Product(delta)
    x, (normed,) = kernels.for_tensor(x, "dit").add_norm(x, product, None, norm.weight, norm.bias, norm.eps, False)
    return x, normed


class FusedWhisperLayer(WhisperLayer):
    def __init__(self, layer: nn.Module) -> None:
        nn.Module.__init__(self)
        self._modules.update(layer._modules)

    def forward(  # type: ignore[override]
        self, x: Tensor, keys: Tensor, values: Tensor, audio: Tensor, position: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        tally.count("fusion")
        run, eps = kernels.for_tensor(x), self.mlp_norm.eps
        qkv = run.matvec(x, *operands(self.qkv), norm=self.attention_norm.weight, eps=eps)
        x = run.matvec(run.attend(qkv, keys, values, position, cos, sin), *operands(self.out), residual=x)
        query = run.matvec(x, *operands(self.cross_q), norm=self.cross_norm.weight, eps=eps)
        x = run.matvec(attend_audio(query, audio), *operands(self.cross_out), residual=x)
        inner = F.gelu(run.matvec(x, *operands(self.up), norm=self.mlp_norm.weight, eps=eps))
        return run.matvec(inner, *operands(self.down), residual=x)


class FusedTextDecoder(TextDecoder):
    def __init__(self, decoder: TextDecoder) -> None:
        vars(self).update(vars(clone(decoder)))
        self.layers = nn.ModuleList(map(FusedWhisperLayer, self.layers))

    def through_layers(self, x: Tensor, cache: KVCache, audio: Tensor) -> Tensor:
        for layer, *state in zip(self.layers, cache.keys, cache.values, audio, strict=True):
            x = layer(x, *state, cache.position, cache.cos, cache.sin)
        return x

    def score(self, x: Tensor, head: Tensor) -> Tensor:
        return kernels.for_tensor(x).matvec(x, head)


@torch.no_grad()
def fuse(decoder: TextDecoder) -> TextDecoder:
    """Raises `Unavailable` if the kernels cannot run here, or do not give the original's logits."""
    if reason := hardware.kernel_obstacle(decoder.table.device):
        raise hardware.Unavailable(reason)
    fused, config, logits = FusedTextDecoder(decoder), decoder.config, []
    audio = noise(config.layers, 2, config.heads, 16, config.head_dim).to(decoder.table)
    with tally.aside():
        for form in (decoder, fused):
            cache = decoder.new_cache()
            tokens = torch.arange(3, device=audio.device).split(1)
            logits.append(torch.cat([form.step(token, cache, audio) for token in tokens]))
    verify(logits[1], logits[0])
    return fused
