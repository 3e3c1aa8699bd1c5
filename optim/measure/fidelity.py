"""How far one model's predictions are from another's, on the same teacher-forced input."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

MAX_KL = 0.05
"""Weight-only FP8 stays well under this, and a wrong kernel goes far over."""
MAX_LATENT_ERROR = 0.1
"""The same line for one pass of a diffusion model, with FP8 weights and activations."""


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


@dataclass(frozen=True)
class Fidelity:
    """A figure is None where it does not apply, or came out non-finite."""

    acceptable: bool
    steps: int
    kl: float | None = None
    kl_p99: float | None = None
    top1: float | None = None
    codebooks: list[Fidelity] = field(default_factory=list)
    latent_error: float | None = None
    """The relative error of what one denoising pass predicts, or of the output of any model that draws no tokens."""
    psnr: float | None = None
    """Of the pictures decoded from that pass, in dB. None beside a `latent_error` means that they are identical."""


@dataclass(frozen=True)
class Score:
    """A judgement of one arm's own output, such as its word error rate."""

    label: str
    value: float | None
    """A share, or None if it is withheld."""
    note: str
    """What was heard, or why the value is withheld."""


def token_fidelity(reference: Tensor, candidate: Tensor) -> Fidelity:
    """From logits [steps, ..., vocabulary]."""
    found = divergence(reference, candidate)
    if not math.isfinite(found.kl):
        return Fidelity(False, len(reference))
    return Fidelity(found.kl <= MAX_KL, len(reference), found.kl, found.kl_p99, found.top1)


def picture_fidelity(reference: Tensor, candidate: Tensor, reference_pictures: Tensor, pictures: Tensor) -> Fidelity:
    """From one pass's predictions, and the pictures, from 0 to 1, that they decode to."""
    error = ((candidate - reference).norm() / reference.norm()).item()
    squared = (pictures - reference_pictures).square().mean().item()
    if not math.isfinite(error + squared):
        return Fidelity(False, 1)
    psnr = -10 * math.log10(squared) if squared else None
    return Fidelity(error <= MAX_LATENT_ERROR, 1, latent_error=error, psnr=psnr)
