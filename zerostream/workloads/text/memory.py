"""What stays on the GPU. With too little memory free, 8-bit weights do not keep their originals."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from optim import Options, Store, Variants, fp8, hardware, int8
from optim.cache import Cache
from optim.clone import clone
from zerostream.weights.checkpoints import placed
from zerostream.workloads.memory import available_bytes
from zerostream.workloads.text.model import TextNetwork

MOST_FOR_WEIGHTS = 2 / 3
"""Of the free memory, what both forms may take together. The rest is for the streams' pages."""


def is_short(model: TextNetwork, device: torch.device, dtype: torch.dtype) -> bool:
    originals, layers = (sum(each.numel() for each in part.parameters()) for part in (model, model.decoder))
    return originals * dtype.itemsize + layers > MOST_FOR_WEIGHTS * available_bytes(device)


class LeanVariants(Variants[TextNetwork]):
    """Of a model on the host. Each format is made on the device when first needed, a linear at a time."""

    def __init__(self, model: TextNetwork, device: torch.device, dtype: torch.dtype, store: Store) -> None:
        super().__init__(model, store)
        self.device, self.dtype, self.store = device, dtype, store
        self._formats: Cache[str, Variants[TextNetwork]] = Cache("upload")

    def __getitem__(self, options: Options) -> TextNetwork:
        for name, obstacle in (("fp8", hardware.fp8_obstacle), ("int8", hardware.kernel_obstacle)):
            if getattr(options, name) and not obstacle(self.device):
                return self._formats.get(name, partial(self._quantised, name))[replace(options, **{name: False})]
        plain = self._formats.get("", lambda: Variants(placed(self.original, self.device, self.dtype), self.store))
        return plain[options]

    def _quantised(self, name: str) -> Variants[TextNetwork]:
        source = clone(self.original)  # int8 folds scales into the norms, which must round as the device's would
        norms = {key: each.to(self.dtype) for key, each in source.state_dict().items() if each.ndim == 1}
        source.load_state_dict(norms, strict=False, assign=True)
        model = fp8(source, device=self.device) if name == "fp8" else int8(source, device=self.device)
        for parameter in model.parameters():  # 8-bit weights and their scales are buffers
            parameter.data = parameter.data.to(self.dtype)
        return Variants(model, self.store)
