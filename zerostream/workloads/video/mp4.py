"""H.264 in MP4, written as fragments that a browser can play as they come."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from zerostream.workloads.video.config import FPS

# `zerolatency` holds no frame back. The ceiling on the bit rate keeps noise, which does not compress, deliverable.
# Where it binds, the bytes depend on the timing of x264's threads. One would repeat, but barely keeps up with the GPU.
X264 = {"preset": "veryfast", "tune": "zerolatency", "crf": "20", "maxrate": "6M", "bufsize": "6M", "g": "48"}
FRAGMENTED = {"movflags": "empty_moov+default_base_moof+frag_every_frame+skip_trailer", "flush_packets": "1"}
SMPTE_170M = 6


class Mp4Encoder:
    """The pieces that `add` returns make one file when joined."""

    def __init__(self, height: int, width: int) -> None:
        import av

        self._pieces: list[bytes] = []
        self._container = av.open(self, "w", format="mp4", options=FRAGMENTED)
        self._stream = self._container.add_stream("libx264", FPS, X264, width=width, height=height, pix_fmt="yuv420p")
        self._stream.codec_context.colorspace = SMPTE_170M  # the matrix that PyAV converts with; players would guess
        self._frame = av.VideoFrame.from_ndarray

    def add(self, frames: np.ndarray, last: bool) -> bytes:
        """The muxer keeps the newest frame until the next comes, or until `last`."""
        for frame in frames:
            self._container.mux(self._stream.encode(self._frame(frame, format="rgb24")))
        if last:
            self._container.mux(self._stream.encode())
            self.close()
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def write(self, piece: bytes) -> None:
        """Where the muxer's output goes."""
        self._pieces.append(bytes(piece))

    def close(self) -> None:
        self._container.close()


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
