"""A transformers chat model's weights on our decoder: token ids in, logits out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from optim.accelerator.transforms import hook_obstacle
from optim.fusion.verify import refusing, verify
from optim.hardware import Unavailable
from optim.layers.decoder import Decoder, DecoderConfig
from optim.layers.embeddings import Lookup
from optim.layers.sampling import Sampler
from optim.measure import tally

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
"""For the logits of the whole model. Rounding builds up over its layers, and another architecture is off by about 1."""


class LanguageModel(nn.Module):
    """Shares the weights of `stock`, except that Q, K and V are merged into a copy, and so are gate and up."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        if reason := hook_obstacle(stock) or _stranger(stock):
            raise Unavailable(reason)
        try:
            with torch.device("meta"):
                self.decoder = Decoder(DecoderConfig.from_transformers(stock.config.to_dict()))
        except ValueError as error:
            raise Unavailable(str(error).rstrip(".")) from error
        with refusing("its weights are not those of its config"):
            weights = {name: weight.detach() for name, weight in stock.model.named_parameters()}
            self.table = nn.Parameter(weights.pop("embed_tokens.weight"), False)
            self.head = nn.Parameter(stock.lm_head.weight.detach(), False)
            merged = {}
            for name, sources in self.decoder.checkpoint_layout().items():
                parts = [weights.pop(source) for source in sources]
                merged[name] = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
            self.decoder.requires_grad_(False).load_state_dict(merged, assign=True)
        if weights or stock.lm_head.bias is not None:
            raise Unavailable(f"our decoder has no place for {next(iter(weights), 'lm_head.bias')}")
        self.lookup, self.sampler = Lookup(), Sampler(len(self.head))
        self._check(stock)

    def _check(self, stock: Any) -> None:
        tokens = torch.arange(1, 9, device=self.table.device) * len(self.table) // 9
        with refusing("it could not be checked against the original"), tally.aside():
            found = self.logits(self.decoder.prefill(self.table[tokens], self.decoder.new_cache(16)))
            expected = stock.forward(tokens[None], use_cache=False, return_dict=True).logits[:, -1]
        verify(found, expected, TOLERANCE[self.table.dtype], "our decoder's logits differ from the original's")

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lookup.score(self.head, hidden)


def _stranger(stock: nn.Module) -> str | None:
    """Adapters, quantised layers and patches all show as a class or a `forward` from somewhere else."""
    for name, module in stock.named_modules():
        homes = (type(module).__module__, getattr(module.forward, "__module__", None) or "")
        if "forward" in vars(module) or not all(home.startswith(("torch.nn.", "transformers.")) for home in homes):
            return f"{name or 'the model'} ({type(module).__name__}) is not transformers' own"
    kinds = {(weight.device, weight.dtype) for weight in stock.parameters()}
    if len(kinds) > 1 or next(iter(kinds))[1] not in TOLERANCE:
        return "its weights are not all of one floating type, on one device"
    return None
