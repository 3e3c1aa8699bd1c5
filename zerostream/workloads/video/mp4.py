"""H.264 in MP4, written as fragments that a browser can play as they come."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from zerostream.workloads.video.config import FPS

# `zerolatency` holds no frame back. The ceiling on the bit rate keeps noise, which does not compress, deliverable.
# Where it binds, the bytes depend on the timing of x264's threads. One would repeat, but barely keeps up with the GPU.
X264 = {"preset": "veryfast", "tune": "zerolatency", "crf": "20", "maxrate": "6M", "bufsize": "6M", "g": "48"}
FRAGMENTED = {"movflags": "empty_moov+default_base_moof+frag_custom+frag_discont+skip_trailer"}
SMPTE_170M = 6


class Mp4Encoder:
    """The pieces that `add` returns make one file when joined, wherever they stop."""

    def __init__(self, height: int, width: int) -> None:
        import av

        self._container = av.open(self, "w", format="mp4", options=FRAGMENTED)
        self._stream = self._container.add_stream("libx264", FPS, X264, width=width, height=height, pix_fmt="yuv420p")
        self._stream.codec_context.colorspace = SMPTE_170M  # the matrix that PyAV converts with; players would guess
        self._container.start_encoding()  # gives the stream the codec's parameters, which `fragment` copies
        self._frame, self._pieces = av.VideoFrame.from_ndarray, 0

    def add(self, frames: np.ndarray, last: bool = False) -> bytes:
        packets = [packet for frame in frames for packet in self._stream.encode(self._frame(frame, format="rgb24"))]
        self._pieces += 1
        piece = fragment(self._stream, packets, self._pieces)
        if last:
            self.close()
        return piece

    def write(self, piece: bytes) -> None:
        """Its own container only holds the stream, so what that writes is dropped."""

    def close(self) -> None:
        self._container.close()


def fragment(like: Any, packets: Iterable[Any], number: int) -> bytes:
    """Frames of a stream, as the piece of a file with this number. The first has the file's header.

    Each has a muxer of its own: one that stays open keeps the newest frame, which a stopped video would then lack.
    """
    import av

    options = {
        **FRAGMENTED,
        "fragment_index": str(number),
        "avoid_negative_ts": "disabled",
        "use_editlist": "0",
        "flush_packets": "1",
    }
    with av.open(written := io.BytesIO(), "w", "mp4", options) as file:
        stream = file.add_stream_from_template(like)
        stream.time_base = Fraction(1, FPS)
        file.start_encoding()
        header = written.tell() if number > 1 else 0
        for packet in packets:
            packet.stream, packet.duration = stream, 1
            file.mux(packet)
    return written.getvalue()[header:]


def whole(fragments: bytes) -> bytes:
    """The same frames as an ordinary MP4."""
    with tempfile.TemporaryDirectory() as folder:
        save([fragments], path := Path(folder) / "video.mp4")  # moving the index to the front takes a real file
        return path.read_bytes()


def save(fragments: Iterable[bytes], path: Path) -> None:
    """Write an ordinary MP4, with its length and index at the front. Nothing is encoded again, or held in memory."""
    import av

    with tempfile.TemporaryFile(dir=path.parent) as spool:
        spool.writelines(fragments)
        spool.seek(0)
        with av.open(spool, "r") as source, av.open(path, "w", "mp4", {"movflags": "faststart"}) as file:
            stream = file.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    file.mux(packet)
