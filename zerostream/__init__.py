"""Streaming speech, video and text on one GPU, with a switch for each optimisation."""

from zerostream import moved  # noqa: F401
