"""Five optimisations for streaming inference, each of which reports whether it really ran.

fast = optim.aoti(optim.fuse(optim.fp8(model)), blocks="layers")
step = optim.Graphed(fast.step)
with optim.Tally().active() as tally:
    step(x, cache)
"""

from optim.ab import Speedup, compare
from optim.compiler import aoti
from optim.decoder import Decoder, DecoderConfig, KVCache
from optim.fusion import fuse
from optim.graphs import Graphed
from optim.hardware import Unavailable
from optim.options import SWITCHES, Options
from optim.quantise import fp8, fp8_report
from optim.sampling import Sampler, Sampling
from optim.store import Store
from optim.tally import Tally
from optim.variants import Variants

__all__ = [
    "SWITCHES",
    "Decoder",
    "DecoderConfig",
    "Graphed",
    "KVCache",
    "Options",
    "Sampler",
    "Sampling",
    "Speedup",
    "Store",
    "Tally",
    "Unavailable",
    "Variants",
    "aoti",
    "compare",
    "fp8",
    "fp8_report",
    "fuse",
]
