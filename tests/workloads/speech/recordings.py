"""A real recording, and copies of it as other programs would save it."""

from fractions import Fraction

import numpy as np

from tests.oracle.cases import FIXTURES

AUSTEN = FIXTURES / "austen.flac"
AUSTEN_WORDS = "Unless to be rather cold-hearted and rather selfish is to be ill-disposed."


def save(path, samples, codec="pcm_s16le", rate=24_000, layout="mono", **options):
    """`samples` are mono at 24 kHz. `options` go to the container."""
    import av

    rows = np.tile(np.asarray(samples, np.float32), (len(av.AudioLayout(layout).channels), 1))
    frame = av.AudioFrame.from_ndarray(rows, format="fltp", layout=layout)
    frame.sample_rate, frame.pts, frame.time_base = 24_000, 0, Fraction(1, 24_000)
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
