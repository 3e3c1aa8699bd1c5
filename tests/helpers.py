import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from optim import Decoder, Options, Store
from zerostream.core.events import Delivery
from zerostream.serving.jobs import StreamJob
from zerostream.serving.runner import Placement, Runner

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
NONE, ALL = Options(), Options.parse("all")


def published(name):
    """A file of the published checkpoints' metadata, which is not part of the repository."""
    path = Path(os.environ.get("ZEROSTREAM_TEST_LAYOUTS", ROOT.parent / "shared" / "checkpoints")) / name
    if not path.exists():
        pytest.skip(f"needs {name} in $ZEROSTREAM_TEST_LAYOUTS")
    return path


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def randomised(module):
    for parameter in module.parameters():
        noise = torch.randn_like(parameter)
        parameter.data = 1 + 0.3 * noise if parameter.ndim == 1 else noise / parameter.shape[-1] ** 0.5
    return module.requires_grad_(False).eval()


def random_decoder(config, device=CPU, dtype=torch.float32):
    return randomised(Decoder(config)).to(device, dtype)


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def snr_db(found, expected):
    """Against the variance, since a constant offset is easy to get right."""
    return 10 * np.log10(np.var(expected) / max(np.mean((np.asarray(found) - expected) ** 2), 1e-30))


def runner_for(workload, device=CPU, dtype=None):
    return Runner(workload, Placement(device, dtype or ("bfloat16" if device.type == "cuda" else "float32")), Store())


def fixed(request, steps):
    return replace(request, max_steps=steps, fixed_length=True)


@dataclass
class Result:
    chunks: list
    receipt: object

    @classmethod
    def of(cls, events):
        *happened, receipt = events
        return cls([event.chunk for event in happened if isinstance(event, Delivery)], receipt)

    @property
    def codes(self):
        return np.concatenate([chunk.codes for chunk in self.chunks])

    @property
    def audio(self):
        return np.concatenate([chunk.samples for chunk in self.chunks])


def run(runner, request, options=NONE):
    return Result.of(StreamJob("", request, options).run(runner))
