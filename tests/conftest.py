import json
import os
import random
import signal
from types import SimpleNamespace

import pytest
import torch

from optim import Options
from tests.oracle.cases import FIXTURES, VOICE_CASES
from tests.oracle.checkpoint import voice_layout, write_checkpoint
from zerostream.core import requests

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers, and the processes that they start, share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts and interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Packages are keyed on the code, so keeping them between runs is safe, and saves minutes.
    os.environ.setdefault("ZEROSTREAM_PACKAGES", str(config.rootpath / ".pytest_cache" / "aoti"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    early = {item.path for item in items if item.get_closest_marker("early")}
    items.sort(key=lambda item: item.path not in early)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _quiet_torch():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def repeatable_seeds(monkeypatch):
    """For requests that cannot bring a seed. With some seeds, random weights end sooner than a test allows for."""
    monkeypatch.setattr(requests, "secrets", SimpleNamespace(randbelow=random.Random(0).randrange))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def tuned(device):
    """What engages on this device without waiting for a compiler."""
    return Options.parse("fp8,fusion,steady_graph,predictor_graph" if device.type == "cuda" else "fusion")


@pytest.fixture(scope="session")
def tiny_checkpoints(tmp_path_factory):
    """Folders in the published layout, by size. Their metadata does not say `seeded`."""
    layouts = {size: json.loads((FIXTURES / f"qwen3-tts-{size}.json").read_text()) for size in ("0b6", "1b7")}
    return {size: write_checkpoint(tmp_path_factory.mktemp(size), layout) for size, layout in layouts.items()}


@pytest.fixture(scope="session")
def voice_checkpoints(tmp_path_factory):
    """Tiny VoiceDesign and Base folders. Their metadata does not say `seeded`."""
    return {kind: write_checkpoint(tmp_path_factory.mktemp(kind), voice_layout(kind)) for kind in VOICE_CASES}


@pytest.fixture
def whisper(monkeypatch):
    """Trained weights, of the smallest size."""
    from zerostream.core.errors import DownloadError
    from zerostream.workloads.speech import transcription

    for module in ("av", "jiwer"):
        pytest.importorskip(module)
    monkeypatch.setenv("ZEROSTREAM_WHISPER", "openai/whisper-tiny")
    try:
        transcription.fetch_whisper("openai/whisper-tiny")
    except DownloadError as error:
        pytest.skip(str(error))
