"""How far one model's predictions are from another's, on the same teacher-forced input."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Divergence:
    kl: float
    """The mean of KL(reference || candidate), in nats."""
    kl_p99: float
    top1: float
    """The share of positions at which both prefer the same token."""


def divergence(reference: Tensor, candidate: Tensor) -> Divergence:
    """Compare logits [..., vocabulary]. A token that the reference rules out (-inf) does not count."""
    p, q = (logits.flatten(0, -2).double().log_softmax(-1) for logits in (reference, candidate))
    kl = torch.where(p == -torch.inf, 0.0, p.exp() * (p - q)).sum(-1).clamp_min(0)
    agreed = p.argmax(-1) == q.argmax(-1)
    return Divergence(kl.mean().item(), kl.quantile(0.99).item(), agreed.double().mean().item())
