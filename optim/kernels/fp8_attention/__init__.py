"""Self-attention with both of its products in FP8."""
