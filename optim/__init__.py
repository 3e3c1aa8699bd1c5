"""Five optimisations for streaming inference, each of which reports whether it really ran.

fast = optim.accelerate(model, "all")
with optim.Tally().active() as tally:
    fast.generate(**inputs)
"""

from optim.accelerator import Accelerator, accelerate
from optim.aot.compiler import aoti
from optim.aot.store import Store
from optim.fusion import fuse
from optim.graphs.graphed import Graphed
from optim.hardware import Unavailable
from optim.layers.decoder import Decoder, DecoderConfig
from optim.layers.kv_cache import KVCache
from optim.layers.sampling import Sampler, Sampling
from optim.measure.ab import Speedup, compare
from optim.measure.ablation import ablate
from optim.measure.tally import Tally
from optim.moved import MOVED
from optim.options import CHOICES, SWITCHES, Options
from optim.quantisation.files import load, save
from optim.quantisation.weight_only import fp8, fp8_report, int8
from optim.variants import Variants

__all__ = [
    "CHOICES",
    "SWITCHES",
    "Accelerator",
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
    "ablate",
    "accelerate",
    "aoti",
    "compare",
    "fp8",
    "fp8_report",
    "fuse",
    "int8",
    "load",
    "save",
]

__getattr__ = MOVED.getter(__name__)
