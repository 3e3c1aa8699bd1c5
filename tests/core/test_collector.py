import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

FORK = """
import gc, os, signal, weakref
import av, numpy as np
from zerostream.core import collector

class Cycle:
    def __init__(self, held=None):
        self.itself, self.held = self, held

gc.disable()
collector.settle()
resampler, frame = av.AudioResampler("flt"), av.AudioFrame.from_ndarray(np.zeros((1, 800), "i2"), "s16", "mono")
frame.sample_rate = 8000
resampler.resample(frame)
inherited = weakref.ref(Cycle(resampler))
del resampler
if not os.fork():
    signal.alarm(30)
    own = weakref.ref(Cycle())
    collector.unsettle()
    gc.collect()
    print("fork", inherited() is None, own() is None, flush=True)
    os._exit(0)
os.wait()
collector.settle()
gc.collect()
print("settled", inherited() is None)
collector.unsettle()
gc.collect()
print("unsettled", inherited() is None)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_collects_its_own_garbage_and_never_its_parents():
    pytest.importorskip("av")
    done = subprocess.run([sys.executable, "-c", FORK], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["fork False True", "settled False", "unsettled True"]
