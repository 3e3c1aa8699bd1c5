"""Transcription: Whisper."""

from zerostream.workloads.transcription.workload import DEFAULT_MODEL, Transcription

__all__ = ["DEFAULT_MODEL", "Transcription"]
