import pytest

from optim import Options
from tests.helpers import runner_for
from zerostream.workloads.video import Video


@pytest.fixture(scope="session")
def video():
    return Video("seeded-tiny")


@pytest.fixture(scope="session")
def runner(video, device):
    return runner_for(video, device)


@pytest.fixture(scope="session")
def fast(device):
    """What engages on this device without waiting for a compiler."""
    return Options.parse("fp8,fusion,steady_graph" if device.type == "cuda" else "fusion")
