"""Text: Llama- and Qwen3-shaped chat models."""

from zerostream.workloads.text.workload import DEFAULT_MODEL, Text

__all__ = ["DEFAULT_MODEL", "Text"]
