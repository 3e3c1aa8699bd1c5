"""Feeding a prompt to a decoder, as the library does."""

from optim.accelerator.prefill import SMALLEST_BUCKET, Prefill

__all__ = ["SMALLEST_BUCKET", "Prefill"]
