"""Text: Llama, Mistral, Qwen2 and Qwen3 chat models."""

from zerostream.workloads.text.workload import DEFAULT_MODEL, Text

__all__ = ["DEFAULT_MODEL", "Text"]
