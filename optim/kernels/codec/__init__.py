"""Causal convolutions and windowed attention, for an audio codec."""
