import pytest
import torch

from optim import Options
from tests.helpers import NONE, runner_for
from zerostream.compare import Compare
from zerostream.workloads.speech import Speech


@pytest.fixture(scope="package")
def comparison():
    speech = Speech("seeded-tiny")
    job = Compare("speech", speech.request("Hi.", max_frames=3, seed=0), NONE, Options(fp8=True, steady_graph=True), 3)
    with torch.no_grad():
        return list(job.run(runner_for(speech)))[-1]
