"""The `fusion` switch."""

from __future__ import annotations

from torch import nn

from optim import hardware
from optim.aot.compiler import CompiledBlock
from optim.clone import M, clone
from optim.fusion import dit
from optim.fusion.decoder import fused_part
from optim.fusion.stock import fused_stack, is_stack
from optim.layers.decoder import Decoder


def fuse(model: M) -> M:
    """A clone of `model` with its decoders and samplers fused. Apply it after `fp8` and before `aoti`.

    An `optim.Decoder` gets whole fused layers. A transformers text model has each residual add folded into the
    RMSNorm after it. A FLUX, Qwen-Image or Wan block gets one kernel between each two matrix products.
    Raises `Unavailable` if the kernels cannot run here, or a fused layer cannot be shown to match its original.
    """
    if not any(type(module) is Decoder or is_stack(module) or dit.is_block(module) for module in model.modules()):
        raise ValueError(
            "fuse found no optim.Decoder, no FLUX, Qwen-Image or Wan block, and no module with embed_tokens, layers"
            f" and norm, in {type(model).__name__}."
        )
    if any(isinstance(module, CompiledBlock) and dit.is_block(module.block) for module in model.modules()):
        raise ValueError(f"fuse cannot rewrite this {type(model).__name__}: apply it before aoti.")
    if reason := hardware.kernel_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)
    return clone(model, _fused)


def _fused(name: str, module: nn.Module) -> nn.Module | None:
    if dit.is_block(module):
        return dit.fused_block(name, module)
    return fused_stack(name, module) if is_stack(module) else fused_part(name, module)
