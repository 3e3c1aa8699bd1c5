"""Streaming speech and text on one GPU, with a switch for each optimisation."""
