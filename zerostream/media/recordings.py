"""Decoding a user's recording, a block at a time. Messages never give its path, which on a server is not the user's."""

from __future__ import annotations

import io
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from zerostream.core.errors import RequestError

Samples = NDArray[np.float32]

PADDING_SECONDS = 0.2
"""What a lossy encoder may have added to a recording of exactly the limit."""
LOWEST_RATE = 1000
"""Hz. Below it there is no speech to hear, and resampling would make gigabytes of a single frame."""
BLOCK_SECONDS, BLOCK_VALUES = 16, 2**21
"""Frames are gathered up to either of these, so that neither length nor a great many channels cost memory."""
JITTER_SECONDS = 0.1
"""A frame that the container puts later than this after the last one has silence before it."""
SPLICE_SECONDS = 10
"""In a broadcast stream, a longer jump is a splice, and players go straight on."""
FORMATS = "WAV, FLAC, MP3, M4A, Ogg, WMA, AMR, or a video in MP4, WebM, MKV, AVI, MPEG, TS or FLV"
# FFmpeg also reads playlists, through which an upload could name other files.
_CONTAINERS = "wav,w64,aiff,caf,au,flac,wv,ape,mp3,aac,ac3,eac3,amr,mov,ogg,matroska,mpeg,mpegts,avi,asf,flv"
_BROADCAST, _BARE = ("mpeg", "mpegts"), ("mp3", "aac", "ac3", "eac3", "amr")
UNREADABLE, NOT_NUMBERS = "could not be decoded", "had samples that are not numbers"


@dataclass
class Losses:
    """What decoding could not read."""

    places: int = 0
    first: float = 0.0
    last: float = -np.inf
    cause: str = UNREADABLE
    ends_at: float | None = None
    """Where the sound stops, if that is before the end that the file's header gives."""

    def add(self, seconds: float, cause: str = UNREADABLE) -> None:
        if not self.places:
            self.first, self.cause = seconds, cause
        self.places, self.last = self.places + (abs(seconds - self.last) > 1), seconds

    def notes(self) -> list[str]:
        where = "a part at" if self.places == 1 else f"{self.places} parts, from"
        damaged = f"The recording is damaged: {where} {clock_time(self.first)} {self.cause}, so words may be missing."
        cut = f"The file is cut short: its sound stops at {clock_time(self.ends_at or 0)}, before its stated end."
        return [damaged] * bool(self.places) + [cut] * (self.ends_at is not None)


@dataclass(frozen=True)
class Recording:
    """One audio track of a file. It is plain data, and each reading starts from the beginning."""

    source: Path | bytes = field(repr=False)
    track: int = 1
    tracks: int = 1
    seconds: float = 0.0
    """Its length as the header gives it, which may be an estimate, or 0."""

    @classmethod
    def open(cls, file: Path | BinaryIO, track: int = 1) -> Recording:
        """Reads the header. A file on disk stays there, and anything else is read into memory."""
        with _reading(file):
            if isinstance(file, Path):
                found = cls(file.resolve() if file.is_file() else file.read_bytes(), track)
            else:
                found = cls(file.read(), track)
        with found._opened() as (container, _):
            return replace(found, tracks=len(container.streams.audio), seconds=(container.duration or 0) / 1e6)

    def scanned_seconds(self) -> float:
        """The length from the packets, of which none is decoded. A browser's recording has none in its header."""
        with self._opened() as (container, stream):
            last = lasting = 0
            for packet in filter(lambda packet: packet is not None, _packets(container, stream)):
                last, lasting = max(last, packet.pts or 0), lasting + (packet.duration or 0)
            return max(float(lasting * stream.time_base), last * stream.time_base - (container.start_time or 0) / 1e6)

    def blocks(self, rate: int, losses: Losses, timed: bool = True) -> Generator[Samples, None, None]:
        """Mono at `rate`. If `timed`, silence fills the gaps in the container's times, as it does in a player."""
        with self._opened() as (container, stream):
            position = 0.0
            for (gap, given, *_), run in groupby(_placed(container, stream, losses, timed), itemgetter(0)):
                if given < LOWEST_RATE:
                    raise RequestError(f"The recording's sample rate is {given} Hz: the lowest is {LOWEST_RATE:,}.")
                for left in range(round((gap - position) * rate) if gap else 0, 0, -BLOCK_SECONDS * rate):
                    yield np.zeros(min(left, BLOCK_SECONDS * rate), np.float32)
                position = max(position, gap)
                for block in resampled(map(_mono, _gathered(map(itemgetter(1), run))), given, rate):
                    if not (finite := np.isfinite(block)).all():
                        losses.add(position + int(finite.argmin()) / rate, NOT_NUMBERS)
                        block = np.where(finite, block, np.float32(0))
                    position += len(block) / rate
                    yield block
            if not position and losses.places:
                raise _not_audio()
            if timed and position < self._stated_seconds(container, stream) - 1:
                losses.ends_at = position

    def _stated_seconds(self, container: Any, stream: Any) -> float:
        """The track's length by its header, or 0 where FFmpeg would only be guessing."""
        name, seconds = container.format.name, float((stream.duration or 0) * stream.time_base)
        if name == "mp3":  # a guess is the length that the file's size gives
            return seconds if stream.bit_rate and 8 * container.size / stream.bit_rate < seconds - 1 else 0
        if name == "wav":  # FFmpeg cuts the length to fit. A program that writes to a pipe states 2 GB or more
            with self._file() as file:
                size = int.from_bytes(head[4:], "little") if (head := file.read(8)).startswith(b"RIFF") else 0
            return seconds * size / container.size if size < 2_000_000_000 else 0
        if name in _BROADCAST or name in _BARE:
            return 0
        if seconds and name != "asf":  # which gives every track the length of the longest
            return seconds
        return ((container.duration or 0) - max(0, container.start_time or 0)) / 1e6 * (len(container.streams) == 1)

    def _file(self) -> BinaryIO:
        with _reading(self.source):
            return self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(self.source)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import av

        opened = self._file()
        try:
            options = {"format_whitelist": _CONTAINERS}
            with opened as file, av.open(file, "r", container_options=options, metadata_errors="replace") as container:
                if not (tracks := container.streams.audio):
                    raise RequestError("The recording has no audio track.")
                if self.track > len(tracks):
                    raise RequestError(f"There is no track {self.track}: the recording has {len(tracks)}.")
                yield container, tracks[self.track - 1]
        except (av.FFmpegError, ValueError, OSError) as error:
            raise _not_audio() from error


def read_recording(source: Path | BinaryIO, rate: int, max_seconds: int) -> Samples:
    """Mono at `rate`, for a short recording that must be taken whole or refused."""
    losses, parts, length = Losses(), [np.zeros(0, np.float32)], 0
    with closing(Recording.open(source).blocks(rate, losses, timed=False)) as blocks:
        for block in blocks:
            parts.append(block)
            if (length := length + len(block)) > (max_seconds + PADDING_SECONDS) * rate:
                raise too_long(max_seconds)
    if losses.places:
        raise RequestError(f"The recording is damaged: a part at {clock_time(losses.first)} {losses.cause}.")
    samples = np.concatenate(parts)
    return samples / np.abs(samples).max(initial=1)


def from_array(samples: NDArray[Any], given: int, rate: int) -> Samples:
    """Mono at `rate`, from floats or PCM integers at `given`. Channels may lie along either axis."""
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        raise RequestError("The samples must be floats or integers, with one dimension, or two for channels.")
    if samples.dtype.kind != "f":
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / np.float32(half) - (samples.dtype.kind == "u")
    mono = np.array(samples, np.float32)  # a copy, as the caller may go on to fill its array again
    if not np.isfinite(peak := np.abs(mono).max(initial=1)):
        raise RequestError("Some of the samples are not numbers.")
    if mono.ndim == 2:
        mono = _mono(mono if len(mono) <= mono.shape[1] else mono.T) if mono.size else mono.ravel()
    if given != rate:
        blocks = (mono[start : start + BLOCK_VALUES] for start in range(0, len(mono), BLOCK_VALUES))
        mono = np.concatenate([mono[:0], *resampled(blocks, given, rate)])
    return mono / peak if peak > 1 else mono


def resampled(blocks: Iterable[Samples], given: int, rate: int) -> Iterator[Samples]:
    """Consecutive mono blocks, from the rate `given` to `rate`."""
    import av

    resampler = av.AudioResampler("fltp", rate=rate)
    for block in blocks:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block)[None], format="fltp", layout="mono")
        frame.sample_rate = given
        yield from (np.asarray(part.to_ndarray()[0], np.float32) for part in resampler.resample(frame))
    yield from (np.asarray(part.to_ndarray()[0], np.float32) for part in resampler.resample(None))


def too_long(max_seconds: int) -> RequestError:
    count, unit = next((max_seconds // size, unit) for size, unit in _UNITS if max_seconds >= 2 * size)
    return RequestError(f"The recording is too long: the limit is {count:g} {unit}. Trim it.")


_UNITS = ((3600, "hours"), (60, "minutes"), (1, "seconds"))


def clock_time(seconds: float) -> str:
    minutes, whole = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}" if minutes >= 60 else f"{minutes}:{whole:02}"


def _not_audio() -> RequestError:
    return RequestError(f"The recording is not audio, or is damaged: use {FORMATS}.")


@contextmanager
def _reading(file: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = f" {file.name!r}" if isinstance(file, Path) else ""
        raise RequestError(f"The recording{name} cannot be read: {error.strerror}.") from error


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """Up to the end, or to a None where the container cannot be followed any further."""
    import av

    try:
        yield from container.demux(stream)
    except (av.FFmpegError, IndexError):  # the latter when damage looks like the start of a new track
        yield None


def _placed(container: Any, stream: Any, losses: Losses, timed: bool) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each frame, after what tells its run from the last: the time of the latest gap's end, and the frame's form.

    Files that were joined end to end may differ in rate and channels, and their times start again.
    """
    import av

    name, unit = container.format.name, float(stream.time_base)
    origin, position, resumed, rejected = (container.start_time or 0) / 1e6, 0.0, 0.0, False
    longest = SPLICE_SECONDS if name in _BROADCAST else (container.duration or np.inf) / 1e6
    tagged = False
    for packet in _packets(container, stream):
        if packet is None:
            return losses.add(position)
        try:
            frames = packet.decode()
        except av.FFmpegError:
            # In a bare run of frames, tags and padding reach the decoder too. Neither was sound.
            content = bytes(packet)
            tagged = name in _BARE and (b"ID3" in content or b"TAG" in content or (tagged and rejected))
            rejected = True
            if not tagged and content.strip(b"\0"):
                losses.add(position)
            continue
        rejected = False
        for frame in frames:
            if timed and frame.pts is not None:
                late = frame.pts * unit - origin - position
                if JITTER_SECONDS < late <= longest:
                    resumed = position = position + late
                elif abs(late) > 1:
                    origin += late
            position += frame.samples / frame.rate
            yield (resumed, frame.rate, frame.layout.name, frame.format.name), frame


def _gathered(frames: Iterable[Any]) -> Iterator[Samples]:
    """Frames of one form, as blocks [channels, samples]. Python would spend more on each than its decoding costs."""
    import av

    fifo, to_floats, size = av.AudioFifo(), av.AudioResampler("flt"), 0

    def drained() -> Iterator[Samples]:
        whole: Any = fifo.read()
        if whole.format.name == "fltp" and whole.layout.nb_channels < 8:  # PyAV overruns the planes of more
            yield np.asarray(whole.to_ndarray(), np.float32)
            return
        for part in to_floats.resample(whole):
            yield np.asarray(part.to_ndarray(), np.float32).reshape(part.samples, -1).T

    for frame in frames:
        size = size or min(BLOCK_SECONDS * frame.rate, BLOCK_VALUES // frame.layout.nb_channels)
        frame.pts = None
        fifo.write(frame)
        if fifo.samples >= size:
            yield from drained()
    if fifo.samples:
        yield from drained()


def _mono(channels: Samples) -> Samples:
    """The average, as FFmpeg's own mix would make stereo 3 dB louder than mono.

    A channel in opposite phase, as from a balanced microphone in a stereo socket, would cancel the other.
    """
    if len(channels) == 1:
        return channels[0]
    with np.errstate(all="ignore"):
        some = channels[:, ::7] - channels[:, ::7].mean(axis=1, keepdims=True)
        sizes = np.linalg.norm(some, axis=1)
        opposed = some @ some[0 if sizes[0] > sizes.max() / 2 else sizes.argmax()] < -0.25 * sizes * sizes.max()
        return (np.where(opposed, -1, 1) / len(channels)).astype(np.float32) @ channels
