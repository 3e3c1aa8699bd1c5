"""Video: causal Wan 2.1, block by block, for as long as is asked."""

from zerostream.workloads.video.workload import DEFAULT_MODEL, Video

__all__ = ["DEFAULT_MODEL", "Video"]
