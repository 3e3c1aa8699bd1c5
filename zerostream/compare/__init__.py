"""Comparison and ablation, for any workload."""

from zerostream.compare.jobs import Ablate, Compare, Outputs
from zerostream.compare.report import Ablation, Comparison, Report

__all__ = ["Ablate", "Ablation", "Compare", "Comparison", "Outputs", "Report"]
