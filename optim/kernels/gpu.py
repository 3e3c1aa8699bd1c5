"""The Triton twin of each function in `reference`."""

from optim.kernels.add_norm import add_norm
from optim.kernels.attention import attend, turn_rows
from optim.kernels.lookup import lookup, sum_rows
from optim.kernels.matvec import final_norm, matvec
from optim.kernels.sampler import restrain, sample

__all__ = ["add_norm", "attend", "final_norm", "lookup", "matvec", "restrain", "sample", "sum_rows", "turn_rows"]
