import io

import numpy as np
import pytest

from zerostream.core.errors import RequestError
from zerostream.media.recordings import read_recording

av = pytest.importorskip("av")


def one_hertz_flac():
    """A few kilobytes, whose first frame alone lasts over an hour."""
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", 1, {"frame_size": "60000"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 60_000), np.int16), format="s16", layout="mono")
        frame.sample_rate = 1
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def test_a_rate_too_low_for_speech_is_refused_before_anything_is_resampled(monkeypatch):
    content = one_hertz_flac()
    monkeypatch.delattr(av, "AudioResampler")
    with pytest.raises(RequestError, match="sample rate is 1 Hz"):
        read_recording(io.BytesIO(content), 16_000, 1800)
