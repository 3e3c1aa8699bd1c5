"""The `fusion` switch."""

from __future__ import annotations

from optim import hardware
from optim.clone import M, clone
from optim.decoder import Decoder
from optim.fused_decoder import fused_part


def fuse(model: M) -> M:
    """A clone of `model` with its decoders and samplers fused. Apply it after `fp8` and before `aoti`.

    Raises `Unavailable` if the kernels cannot run here, or if a fused layer does not match its original.
    """
    if reason := hardware.kernel_obstacle(hardware.device_of(model)):
        raise hardware.Unavailable(reason)
    if not any(type(module) is Decoder for module in model.modules()):
        raise ValueError(f"fuse found no optim.Decoder in {type(model).__name__}.")
    return clone(model, fused_part)
