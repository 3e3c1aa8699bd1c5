"""The `fusion` switch."""

from __future__ import annotations

from torch import nn

from optim import hardware
from optim.clone import M, clone
from optim.fusion.decoder import fused_part
from optim.fusion.stock import fused_stack, is_stack
from optim.layers.decoder import Decoder


def fuse(model: M) -> M:
    """A clone of `model` with its decoders and samplers fused. Apply it after `fp8` and before `aoti`.

    An `optim.Decoder` gets whole fused layers. A transformers text model has each residual add folded into the
    RMSNorm after it. Raises `Unavailable` if the kernels cannot run here, or a fused layer cannot be shown to
    match its original.
    """
    if not any(type(module) is Decoder or is_stack(module) for module in model.modules()):
        raise ValueError(
            f"fuse found no optim.Decoder, and no module with embed_tokens, layers and norm, in {type(model).__name__}."
        )
    if reason := hardware.kernel_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)
    return clone(model, _fused)


def _fused(name: str, module: nn.Module) -> nn.Module | None:
    return fused_stack(name, module) if is_stack(module) else fused_part(name, module)
