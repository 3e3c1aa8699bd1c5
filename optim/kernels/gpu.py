"""The Triton twin of each function in `reference`."""

from optim.kernels.attention import attend
from optim.kernels.matvec import final_norm, matvec
from optim.kernels.sampler import lookup, sample

__all__ = ["attend", "final_norm", "lookup", "matvec", "sample"]
