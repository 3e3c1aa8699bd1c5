"""Encoding a long recording while it is made: in parts, each in a process of its own, with no seam between them.

A part's encoder also gets the sound on either side of it, and the packets of those margins are dropped. Parts begin on
the codec's own frames, so the packets that remain follow on from each other as one encoder's would. What a codec
carries from frame to frame then differs only by rounding, and a cut is put in the quietest place, such as a pause.

PyAV holds the GIL for part of every frame, so threads would slow each other and the model. This module is also the
program that those processes run, and imports no torch.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any

import numpy as np

from zerostream.core.errors import RunError
from zerostream.media.encoders import SAMPLE_RATE, audio_frame

PART_SECONDS = 300
"""A process takes about a fifth as long to start as to encode this. It is also what is left to encode at the end."""
MARGIN_FRAMES = 50
MAX_PROCESSES = 12

Settings = tuple[str, int | None, dict[str, str]]
"""A codec, its bit rate and its options."""
Packets = list[tuple[int, int, bytes]]
"""Each one's time and duration, in samples, and its content."""


class SerialEncoder:
    """For a lossless codec, whose frames are numbered and summed from the start, and which is quick enough alone.

    A file's header has its chapters, which are known only at the end. Until then the packets wait in `spool`.
    """

    def __init__(self, stream: Any, spool: IO[bytes]) -> None:
        self._stream, self._spool = stream, spool
        self._start = 0
        """The number of the first sample that is not yet with an encoder."""

    def add(self, pcm: bytes) -> None:
        if pcm:
            pickle.dump(_plain(self._stream.encode(audio_frame(pcm, self._start))), self._spool)
            self._start += len(pcm) // 2

    def finish(self) -> Iterator[list[Any]]:
        """All the packets, in order, for the stream's container."""
        yield from self._spooled()
        yield self._stream.encode()

    def close(self) -> None:
        """Stop whatever is still at work."""

    def _spooled(self) -> Iterator[list[Any]]:
        import av

        end, stream, time_base = self._spool.tell(), self._stream, self._stream.codec_context.time_base
        self._spool.seek(0)
        while self._spool.tell() < end:
            packets = []
            for time, duration, content in pickle.load(self._spool):
                packets.append(packet := av.Packet(content))
                packet.stream, packet.time_base, packet.is_keyframe = stream, time_base, True
                packet.pts, packet.dts, packet.duration = time, time, duration
            yield packets


class ParallelEncoder(SerialEncoder):
    """The result depends on the samples alone, and not on how they came or on the number of cores."""

    def __init__(self, stream: Any, spool: IO[bytes], settings: Settings) -> None:
        super().__init__(stream, spool)
        stream.codec_context.open()
        self._settings, self._frame = settings, stream.codec_context.frame_size
        self._margin = MARGIN_FRAMES * self._frame
        self._held, self._lead = bytearray(), 0
        """The samples from `_start` on, after `_lead` of those before it."""
        self._width = min(MAX_PROCESSES, cores())
        self._threads = ThreadPoolExecutor(self._width, "zerostream-encoder")
        self._parts: deque[Future[bytes]] = deque()

    def add(self, pcm: bytes) -> None:
        """It waits only when every core has a part, and so memory does not follow the recording's length."""
        self._held += pcm
        frames = PART_SECONDS * SAMPLE_RATE // self._frame
        while len(self._held) // 2 >= self._lead + frames * self._frame + self._margin:
            length = self._cut(frames)
            sound = bytes(memoryview(self._held)[: 2 * (self._lead + length + self._margin)])
            wanted = range(self._lead // self._frame, (self._lead + length) // self._frame)
            part = (self._settings, sound, self._start - self._lead, wanted)
            self._parts.append(self._threads.submit(_in_a_process, part))
            del self._held[: 2 * (self._lead + length - self._margin)]
            self._start, self._lead = self._start + length, self._margin
            while self._parts and (self._parts[0].done() or len(self._parts) > self._width):
                self._spool.write(self._parts.popleft().result())

    def finish(self) -> Iterator[list[Any]]:
        """The stream's own encoder takes the last part, as its packets tell the container where the sound ends."""
        last = _encoded(self._stream, bytes(self._held), self._start - self._lead)
        while self._parts:
            self._spool.write(self._parts.popleft().result())
        for number, packets in enumerate(self._spooled()):
            if not number and last[0].has_sidedata("skip_samples"):  # the codec's delay, which an MP3's header gives
                packets[0].set_sidedata(last[0].get_sidedata("skip_samples"))
            yield packets
        yield last[self._lead // self._frame :]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _cut(self, frames: int) -> int:
        """A part's length: up to the quietest frames of its last tenth."""
        first = frames - frames // 10
        start, end = (2 * (self._lead + each * self._frame) for each in (first, frames))
        samples = np.frombuffer(self._held[start:end], "<i2").astype(np.int32)
        loudness = np.convolve(np.abs(samples).reshape(-1, self._frame).sum(1), np.ones(6), "valid")
        return (first + int(loudness.argmin()) + 4) * self._frame


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def add_stream(container: Any, settings: Settings) -> Any:
    codec, bit_rate, options = settings
    stream = container.add_stream(codec, SAMPLE_RATE, {"flags": "+bitexact", **options}, layout="mono")
    if bit_rate:
        stream.bit_rate = bit_rate
    return stream


def _encoded(stream: Any, pcm: bytes, start: int) -> list[Any]:
    step = 2 * 10 * SAMPLE_RATE
    frames = (audio_frame(pcm[at : at + step], start + at // 2) for at in range(0, len(pcm), step))
    return [packet for frame in (*frames, None) for packet in stream.encode(frame)]


def _plain(packets: list[Any]) -> Packets:
    return [(packet.pts, packet.duration, bytes(packet)) for packet in packets]


def _in_a_process(part: tuple[Settings, bytes, int, range]) -> bytes:
    """Not `multiprocessing`, whose workers import the caller's main module, and outlive a parent that is killed."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment) as process:
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            pickle.dump(part, process.stdin)  # at once: `communicate` would take the GIL for every 4 KB
        packets, said = process.communicate()
    if process.returncode:
        cause = said.decode(errors="replace").strip().rpartition("\n")[2] or f"status {process.returncode}"
        raise RunError(f"A part of the recording could not be encoded ({cause}).")
    return packets


def _main() -> None:
    import av

    if hasattr(os, "nice"):
        os.nice(5)  # the thread that feeds the GPU comes first
    settings, pcm, start, wanted = pickle.load(sys.stdin.buffer)
    with av.open(os.devnull, "w", format="null") as container:
        packets = _encoded(add_stream(container, settings), pcm, start)
    pickle.dump(_plain(packets[wanted.start : wanted.stop]), sys.stdout.buffer)


if __name__ == "__main__":
    _main()
