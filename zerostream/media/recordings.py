"""Decoding a user's recording. Messages never give its path, which on a server is not the user's."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from itertools import chain, groupby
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
MIXED_SECONDS = 32
"""Channels are mixed this much at a time, so that a long recording with many of them is never held whole."""
FORMATS = "WAV, FLAC, MP3, M4A, Ogg or WebM"
# FFmpeg also reads playlists, through which an upload could name other files.
_CONTAINERS = "wav,w64,aiff,caf,flac,mp3,aac,mov,ogg,matroska"


def read_recording(source: Path | BinaryIO, rate: int, max_seconds: int) -> Samples:
    """Mono at `rate`. A recording is taken whole or refused."""
    import av

    try:
        opened = source.open("rb") if isinstance(source, Path) else nullcontext(source)
    except OSError as error:
        raise RequestError(f"The recording {Path(error.filename).name!r} cannot be read: {error.strerror}.") from error
    length = 0

    def block(part: Samples) -> tuple[int, int]:
        nonlocal length
        length += part.shape[1]
        if length > (max_seconds + PADDING_SECONDS) * rate:
            limit = f"{max_seconds} seconds" if max_seconds < 120 else f"{max_seconds // 60} minutes"
            raise RequestError(f"The recording is too long: the limit is {limit}. Trim it.")
        if not np.isfinite(part).all():
            raise RequestError("The recording is damaged: some of its samples are not numbers.")
        return len(part), length // (MIXED_SECONDS * rate)

    try:
        with opened as file, closing(_decode(file, rate)) as decoded:
            mixed = [_mono(np.concatenate(list(parts), axis=1)) for _, parts in groupby(decoded, block)]
    except (av.FFmpegError, ValueError, OSError) as error:
        raise RequestError(f"The recording is not audio, or is damaged: use {FORMATS}.") from error
    samples = np.concatenate([np.zeros(0, np.float32), *mixed])
    return samples / np.abs(samples).max(initial=1)


def _mono(channels: Samples) -> Samples:
    """The average, as FFmpeg's own mix would make stereo 3 dB louder than mono.

    A channel in opposite phase, as from a balanced microphone in a stereo socket, would cancel the other.
    """
    centred = channels - channels.mean(axis=1, keepdims=True, dtype=np.float64)
    sizes = np.linalg.norm(centred, axis=1)
    opposed = centred @ centred[0 if sizes[0] > sizes.max() / 2 else sizes.argmax()] < -0.25 * sizes * sizes.max()
    return np.where(opposed[:, None], -channels, channels).mean(axis=0, dtype=np.float32)


def _decode(file: BinaryIO, rate: int) -> Generator[Samples, None, None]:
    """Parts [channels, samples] at `rate`. Files that were joined end to end may differ in rate and channels."""
    import av

    with av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as container:
        if not container.streams.audio:
            raise RequestError("The recording has no audio track.")
        runs = groupby(_frames(container), lambda frame: (frame.rate, frame.layout.name, frame.format.name))
        for (given, *_), frames in runs:
            if given < LOWEST_RATE:
                raise RequestError(f"The recording's sample rate is {given} Hz: the lowest is {LOWEST_RATE:,}.")
            resampler = av.AudioResampler("fltp", rate=rate)
            for frame in chain(frames, [None]):
                yield from (np.asarray(part.to_ndarray(), np.float32) for part in resampler.resample(frame))


def _frames(container: Any) -> Iterator[Any]:
    """MP3 and AAC are bare runs of frames, so at a join the next file's tags reach the decoder, which rejects them."""
    import av

    tagged = False
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            tagged = tagged or any(tag in bytes(packet) for tag in (b"ID3", b"TAG"))
            if not tagged or container.format.name not in ("mp3", "aac"):
                raise
