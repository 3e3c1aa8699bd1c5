"""Speech in the formats that players read, and at another speed, a piece at a time.

Both classes take mono 16-bit samples at 24 kHz, as `AudioChunk.pcm` gives them. The pieces that they return, joined,
depend on those samples alone, and not on how they were divided. Plain pcm at speed 1 does not import PyAV.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from zerostream.core.errors import RequestError

SAMPLE_RATE = 24_000
"""Of all speech that is made."""
SLOWEST, FASTEST = 0.25, 4.0


@dataclass(frozen=True)
class Format:
    container: str
    codec: str
    media_type: str
    bit_rate: int | None = None
    streamed: Mapping[str, str] = field(default_factory=dict)
    """The muxer's options when it cannot go back to its header."""
    quick: Mapping[str, str] = field(default_factory=dict)
    """The encoder's options for a stream. Its defaults spend two to four times as long, for music's sake."""


FORMATS = {
    "mp3": Format(
        "mp3", "libmp3lame", "audio/mpeg", 64_000, {"write_xing": "0", "id3v2_version": "0"}, {"compression_level": "7"}
    ),
    # By default a page of Ogg holds 1 s.
    "opus": Format("ogg", "libopus", "audio/ogg", 48_000, {"page_duration": "40000"}, {"compression_level": "3"}),
    "aac": Format("adts", "aac", "audio/aac", 64_000, quick={"aac_coder": "fast"}),
    "flac": Format("flac", "flac", "audio/flac", streamed={"metadata_header_padding": "0"}),
    "wav": Format("wav", "pcm_s16le", "audio/wav"),
    "pcm": Format("s16le", "pcm_s16le", "audio/pcm"),
    "ulaw": Format("mulaw", "pcm_mulaw", "audio/pcmu"),
    "alaw": Format("alaw", "pcm_alaw", "audio/pcma"),
}


def audio_frame(pcm: bytes, start: int) -> Any:
    """A PyAV frame whose first sample is number `start` of its stream."""
    import av

    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
    frame.sample_rate, frame.time_base, frame.pts = SAMPLE_RATE, Fraction(1, SAMPLE_RATE), start
    return frame


class Tempo:
    """Changes the speed and keeps the pitch. It holds back some tens of milliseconds, until `finish`."""

    def __init__(self, speed: float) -> None:
        if not SLOWEST <= speed <= FASTEST:
            raise RequestError(f"The speed must be from {SLOWEST:g} to {FASTEST:g}, not {speed:g}.")
        self.speed, self._samples = speed, 0
        self._graph: Any = None
        if speed == 1:
            return
        import av.filter

        self._graph = graph = av.filter.Graph()
        source = graph.add_abuffer(
            sample_rate=SAMPLE_RATE, format="s16", layout="mono", time_base=Fraction(1, SAMPLE_RATE)
        )
        # One `atempo` refuses less than a half, and skips samples above double.
        factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        stages = [graph.add("atempo", str(factor)) for factor in factors]
        graph.link_nodes(source, *stages, graph.add("abuffersink")).configure()

    def add(self, pcm: bytes) -> bytes:
        if self._graph is None or not pcm:
            return pcm
        self._graph.push(audio_frame(pcm, self._samples))
        self._samples += len(pcm) // 2
        return self._ready()

    def finish(self) -> bytes:
        if self._graph is None:
            return b""
        self._graph.push(None)
        return self._ready()

    def _ready(self) -> bytes:
        pieces = []
        with suppress(BlockingIOError, EOFError):
            while True:
                pieces.append(self._graph.pull().to_ndarray().tobytes())
        return b"".join(pieces)


class _Pieces(list[bytes]):
    """Where a muxer's output goes."""

    def write(self, piece: bytes) -> None:
        self.append(bytes(piece))


class AudioEncoder:
    """What `add` and then `finish` return makes one stream when joined.

    Given a `file`, it writes there instead, with the length in its header, and they return nothing.
    """

    def __init__(
        self,
        format: str | Format,
        rate: int = SAMPLE_RATE,
        *,
        bit_rate: int | None = None,
        speed: float = 1.0,
        file: Path | BinaryIO | None = None,
    ) -> None:
        if isinstance(format, str):
            if format not in FORMATS:
                raise RequestError(f"There is no audio format {format!r}. The formats are {', '.join(FORMATS)}.")
            format = FORMATS[format]
        self.format = format
        self.container: Any = None
        """PyAV's, for metadata and chapters, which must be set before the first `add`."""
        self._tempo = Tempo(speed)
        self._pieces = _Pieces()
        self._samples = 0
        if (format, rate, file) == (FORMATS["pcm"], SAMPLE_RATE, None):
            return
        import av

        rates = av.Codec(format.codec, "w").audio_rates
        if rates and rate not in rates:
            raise RequestError(f"{format.codec} has no rate of {rate} Hz. It has {', '.join(map(str, sorted(rates)))}.")
        options = {"fflags": "+bitexact"}  # no version stamps, and no random serial number in Ogg
        if file is None:
            options |= {"flush_packets": "1", **format.streamed}
        self.container = av.open(self._pieces if file is None else file, "w", format=format.container, options=options)
        settings = {"flags": "+bitexact", **(format.quick if file is None else {})}
        self._stream = self.container.add_stream(format.codec, rate, settings, layout="mono")
        if bit_rate := bit_rate or format.bit_rate:
            self._stream.bit_rate = bit_rate

    def add(self, pcm: bytes) -> bytes:
        return self._encoded(self._tempo.add(pcm))

    def set_speed(self, speed: float) -> bytes:
        """For what is added from now on. Returns what the last speed had held back."""
        if speed == self._tempo.speed:
            return b""
        ended, self._tempo = self._tempo, Tempo(speed)
        return self._encoded(ended.finish())

    def finish(self) -> bytes:
        last = self._encoded(self._tempo.finish())
        if self.container is not None:
            self.container.start_encoding()  # a stream of no samples still has its header
            self.container.mux(self._stream.encode())
            self.container.close()
        return last + self._written()

    def _encoded(self, pcm: bytes) -> bytes:
        if self.container is None or not pcm:
            return pcm
        self.container.mux(self._stream.encode(audio_frame(pcm, self._samples)))
        self._samples += len(pcm) // 2
        return self._written()

    def _written(self) -> bytes:
        written = b"".join(self._pieces)
        self._pieces.clear()
        return written
