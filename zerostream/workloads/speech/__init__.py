"""Speech: Qwen3-TTS 12Hz."""

from zerostream.workloads.speech.workload import DEFAULT_MODEL, Speech

__all__ = ["DEFAULT_MODEL", "Speech"]
