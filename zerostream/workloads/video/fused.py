"""The transformer under `fp8`, `fusion`, `aoti` and `fp8_attention`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from optim import Store, Variants, aoti, hardware, int8
from optim.clone import clone
from optim.fusion.verify import verify
from optim.kernels.dit.reference import GELU_LINEAR_SHARED_BYTES, Product, Rows
from optim.measure import tally
from optim.moved import renamed
from optim.quantisation.w8a8 import W8A8Linear, row_kernels, w8a8
from zerostream.workloads.video import attention
from zerostream.workloads.video.config import EPS
from zerostream.workloads.video.model import (
    GAIN,
    GATE,
    MLP_GAIN,
    MLP_GATE,
    MLP_SHIFT,
    SHIFT,
    Layers,
    Transformer,
    VideoNetwork,
)
from zerostream.workloads.video.window import Window

TOLERANCE = 0.1
"""The relative error, in what a layer adds, at which its fused form is refused. FP8 rounding accounts for half."""


def variants(model: VideoNetwork, store: Store) -> Variants[VideoNetwork]:
    return Variants(
        model,
        store,
        fp8=quantise,
        int8=lambda plain: int8(plain, lambda name, _: ".layers." in name),
        fusion=fuse,
        aoti=lambda plain: aoti(aoti(plain, "before", store), "after", store),
        fp8_attention=attend_in_fp8,
    )


def quantise(model: VideoNetwork) -> VideoNetwork:
    return w8a8(model, lambda name, _: ".layers." in name)


def fuse(model: VideoNetwork) -> VideoNetwork:
    """A clone with one kernel between each two matrix products. Apply it after `fp8` and before `aoti`."""
    if reason := hardware.kernel_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)
    _check_first_layer(model.denoiser)
    return clone(model, lambda _, part: FusedLayers(part.before, part.after) if type(part) is Layers else None)


def attend_in_fp8(model: VideoNetwork) -> VideoNetwork:
    """Self-attention lies between the compiled modules, so this can come last and needs no package."""
    if reason := hardware.fp8_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)
    twin = clone(model)
    for part in twin.modules():
        if isinstance(part, Layers | FusedLayers):
            vars(part)["attend"] = attention.fp8 if isinstance(part, Layers) else attention.fp8_splits
    return twin


def _product(linear: nn.Module, rows: Rows) -> Product:
    return linear.product(rows) if isinstance(linear, W8A8Linear) else Product(linear(*rows))


class _Rewritten(nn.Module):
    """Has the parts of `original`, and another `forward`."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.parts = nn.ModuleDict(dict(original.named_children()))
        self.quantise = any(isinstance(part, W8A8Linear) for part in original.children())


class FusedBefore(_Rewritten):
    @renamed(turns="rotary")
    def forward(self, rotary: Tensor, keys: Tensor, values: Tensor, *normed: Tensor) -> Tensor:
        tally.count("fusion")
        parts = self.parts
        norms = parts["q_norm"].weight, parts["k_norm"].weight
        return row_kernels(keys).split_heads(_product(parts["qkv"], normed), *norms, EPS, rotary, keys, values)


class FusedAfter(_Rewritten):
    """Ends with the next layer's first norm, so that the last residual add has a kernel to share."""

    bounds: Tensor | None

    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        up, device, bounds = self.parts["up"], hardware.device_of(original), None
        roomy = device.type != "cuda" or hardware.shared_bytes(device) >= GELU_LINEAR_SHARED_BYTES
        if isinstance(up, W8A8Linear) and roomy and up.in_features % 32 == 0:
            bounds = torch.stack((up.widened().norm(dim=1).max(), up.bias.detach().float().abs().max()))
        self.register_buffer("bounds", bounds)

    @renamed(shares="kv_splits")
    def forward(
        self,
        x: Tensor,
        kv_splits: Tensor,
        log_sums: Tensor | None,
        modulation: Tensor,
        following: Tensor,
        text: Tensor,
        prompt_rows: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        tally.count("fusion")
        run, parts, quantise = row_kernels(x), self.parts, self.quantise
        delta = _product(parts["out"], run.merge_heads(kv_splits, log_sums, quantise))
        norm = parts["cross_norm"]
        x, rows = run.add_norm(x, delta, modulation[GATE], norm.weight, norm.bias, EPS, quantise)
        q = run.rms_norm(_product(parts["cross_q"], rows), parts["cross_q_norm"].weight, EPS)
        if prompt_rows is None:
            prompt_rows = torch.full((1,), text.shape[2], device=x.device)
        attended = run.attend_prompt(q, text, prompt_rows)
        delta = _product(
            parts["cross_out"], run.activate(Product(attended), quantise=True) if quantise else (attended,)
        )
        up: Any = parts["up"]
        bounded = self.bounds is not None
        x, rows = run.add_norm(x, delta, None, modulation[MLP_GAIN], modulation[MLP_SHIFT], EPS, quantise, bounded)
        if bounded:
            tally.count("fp8")
            rows = run.gelu_linear(rows, up.stored, up.scale, up.bias, self.bounds)
        else:
            rows = run.activate(_product(up, rows), gelu=True, quantise=quantise)
        delta = _product(parts["down"], rows)
        x, rows = run.add_norm(x, delta, modulation[MLP_GATE], following[GAIN], following[SHIFT], EPS, quantise)
        return x, *rows


class FusedLayers(nn.Module):
    attend = staticmethod(attention.splits)

    def __init__(self, before: nn.ModuleList, after: nn.ModuleList) -> None:
        super().__init__()
        self.before, self.after = nn.ModuleList(map(FusedBefore, before)), nn.ModuleList(map(FusedAfter, after))
        self.quantise = isinstance(before[0].qkv, W8A8Linear)

    @renamed(turns="rotary")
    def forward(
        self, x: Tensor, modulations: Tensor, rotary: Tensor, text: Tensor, window: Window, keys_only: bool
    ) -> Tensor:
        own, last = modulations.unbind(), len(self.before) - 1
        _, normed = row_kernels(x).add_norm(x, None, None, own[0][GAIN], own[0][SHIFT], EPS, self.quantise)
        for index, (keys, values) in enumerate(zip(window.keys, window.values, strict=True)):
            q = self.before[index](rotary, keys, values, *normed)
            if keys_only and index == last:
                break
            kv_splits = self.attend(q, keys[:, : window.visible], values[:, : window.visible])
            x, *normed = self.after[index](
                x, *kv_splits, own[index], own[min(index + 1, last)], text[index], window.prompt_rows
            )
        return x


@torch.no_grad()
def _check_first_layer(transformer: Transformer) -> None:
    """Run a random block through both forms. The layers are alike, so the first stands for all."""
    config, like = replace(transformer.config, layers=1), transformer.modulation
    generator = torch.Generator(like.device).manual_seed(0)
    x, modulations, text = (
        like.new_empty(shape).normal_(generator=generator)
        for shape in ((config.tokens, config.width), (1, 6, config.width), (1, 2, config.heads, 64, config.head_size))
    )
    plain = clone(transformer.layers)
    plain.before, plain.after = plain.before[:1], plain.after[:1]
    window = Window(config, 12, like)
    with tally.aside():
        expected, found = (
            form(x, modulations, window.rotary, text, window, False).float() - x
            for form in (plain, FusedLayers(plain.before, plain.after))
        )
    verify(found, expected, TOLERANCE)
