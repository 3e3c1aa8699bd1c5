import pytest

from tests.helpers import runner_for
from zerostream.workloads.transcription import Transcription

TINY = "openai/whisper-tiny"


@pytest.fixture(scope="session")
def whisper_tiny():
    """Trained weights, which are downloaded from the hub."""
    for module in ("av", "jiwer"):
        pytest.importorskip(module)
    return Transcription(TINY)


@pytest.fixture(scope="session")
def tiny_runner(whisper_tiny):
    return runner_for(whisper_tiny)
