"""The Triton twin of each function in `reference`."""

from optim.kernels.decode.add_norm import add_norm
from optim.kernels.decode.attention import attend, rotary_prefill
from optim.kernels.decode.lookup import lookup, sum_rows
from optim.kernels.decode.matvec import final_norm, matvec
from optim.kernels.decode.sampler import apply_penalties, sample

__all__ = [
    "add_norm",
    "apply_penalties",
    "attend",
    "final_norm",
    "lookup",
    "matvec",
    "rotary_prefill",
    "sample",
    "sum_rows",
]
