import pytest

from tests.oracle.cases import VOICE_CASES
from tests.oracle.checkpoint import voice_layout, write_checkpoint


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
