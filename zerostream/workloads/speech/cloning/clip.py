"""Reading a reference recording."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from zerostream.core.errors import RequestError
from zerostream.workloads.speech.config import SAMPLE_RATE
from zerostream.workloads.speech.files import opened

Samples = NDArray[np.float32]

MIN_SECONDS, MAX_SECONDS = 1, 30
PADDING_SECONDS = 0.2
"""What a lossy encoder may have added to a clip of exactly the limit."""
SILENCE = 10 ** (-50 / 20)
FORMATS = "WAV, FLAC, MP3, M4A, Ogg or WebM"
# FFmpeg also reads playlists, through which an upload could name other files.
_CONTAINERS = "wav,w64,aiff,caf,flac,mp3,aac,mov,ogg,matroska"


def read_clip(path: Path) -> Samples:
    """Mono at 24 kHz. A clip is taken whole or refused: cropped, it would no longer match its transcript."""
    import av

    parts: list[Samples] = []
    length = 0
    try:
        with opened(path, "recording") as file, closing(_decode(file)) as decoded:
            for part in decoded:
                parts.append(part)
                length += part.shape[1]
                if length > (MAX_SECONDS + PADDING_SECONDS) * SAMPLE_RATE:
                    raise RequestError(f"The recording is too long: the limit is {MAX_SECONDS} seconds. Trim it.")
    except (av.FFmpegError, ValueError, OSError) as error:
        raise RequestError(f"The recording is not audio, or is damaged: use {FORMATS}.") from error
    if length < MIN_SECONDS * SAMPLE_RATE:
        seconds = length * 100 // SAMPLE_RATE / 100
        raise RequestError(f"The recording is too short: {seconds:g} s, and at least {MIN_SECONDS} s is needed.")
    if not all(np.isfinite(part).all() for part in parts):
        raise RequestError("The recording is damaged: some of its samples are not numbers.")
    samples = np.concatenate([_mono(np.concatenate(list(alike), axis=1)) for _, alike in groupby(parts, len)])
    if np.ptp(samples) / 2 < SILENCE:
        raise RequestError("The recording is silent: check the microphone, or choose another file.")
    return samples / max(1, np.abs(samples).max())


def _mono(channels: Samples) -> Samples:
    """The average, as FFmpeg's own mix would make stereo 3 dB louder than mono.

    A channel in opposite phase, as from a balanced microphone in a stereo socket, would cancel the other.
    """
    centred = channels - channels.mean(axis=1, keepdims=True, dtype=np.float64)
    sizes = np.linalg.norm(centred, axis=1)
    opposed = centred @ centred[0 if sizes[0] > sizes.max() / 2 else sizes.argmax()] < -0.25 * sizes * sizes.max()
    return np.where(opposed[:, None], -channels, channels).mean(axis=0, dtype=np.float32)


def _decode(file: BinaryIO) -> Generator[Samples, None, None]:
    """Parts [channels, samples] at 24 kHz. Files that were joined end to end may differ in rate and channels."""
    import av

    with av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as container:
        if not container.streams.audio:
            raise RequestError("The recording has no audio track.")
        for _, frames in groupby(_frames(container), lambda frame: (frame.rate, frame.layout.name, frame.format.name)):
            resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE)
            for frame in chain(frames, [None]):
                yield from (part.to_ndarray() for part in resampler.resample(frame))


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


def resample(samples: Samples, rate: int) -> Samples:
    """From 24 kHz to `rate`."""
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
    frame.sample_rate = SAMPLE_RATE
    resampler = av.AudioResampler("fltp", rate=rate)
    return np.concatenate([part.to_ndarray()[0] for part in (*resampler.resample(frame), *resampler.resample(None))])
