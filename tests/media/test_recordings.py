import io

import pytest

from benchmarks.trouble import one_hertz_flac
from zerostream.core.errors import RequestError
from zerostream.media.recordings import read_recording

av = pytest.importorskip("av")


def test_a_rate_too_low_for_speech_is_refused_before_anything_is_resampled(monkeypatch):
    content = one_hertz_flac()
    monkeypatch.delattr(av, "AudioResampler")
    with pytest.raises(RequestError, match="sample rate is 1 Hz"):
        read_recording(io.BytesIO(content), 16_000, 1800)
