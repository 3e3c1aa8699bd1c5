"""Checking what a caller gives to be heard: a file, or samples with their rate."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerostream.core.errors import RequestError
from zerostream.core.requests import checked_count
from zerostream.media.recordings import LOWEST_RATE, PADDING_SECONDS, Losses, Recording, Samples, from_array, too_long
from zerostream.workloads.transcription.parameters import MAX_HOURS
from zerostream.workloads.transcription.passages import WINDOW
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

MIN_SECONDS = 0.1
SHORT_SECONDS = 120
"""Up to this, a recording is decoded and its speech found as it is checked, so that the GPU never waits for either."""
HIGHEST_RATE = 768_000


class Sound(NamedTuple):
    samples: Samples
    """Mono at 16 kHz. Of a long file, only its first window."""
    recording: Recording | None = None
    """A long file, which is still to be decoded."""
    tracks: int = 1
    notes: tuple[str, ...] = ()


def checked_sound(given: Any, track: int) -> Sound:
    if given is None:
        raise RequestError("There is no recording: give a file.")
    if not isinstance(given, Path) and not hasattr(given, "read"):
        return Sound(_long_enough(_samples(given)))
    recording, losses, blocks = Recording.open(given, track), Losses(), [np.zeros(0, np.float32)]
    _check_length(recording.seconds)
    others = f"This is audio track {track} of {recording.tracks}. The track setting chooses another."
    notes = (others,) * (recording.tracks > 1)
    wanted = WINDOW if recording.seconds > SHORT_SECONDS else SHORT_SECONDS * SAMPLE_RATE
    with closing(recording.blocks(SAMPLE_RATE, losses)) as decoded:
        for block in decoded:
            blocks.append(block)
            if (length := sum(map(len, blocks))) > wanted:
                seconds = recording.seconds if wanted == WINDOW else recording.scanned_seconds()
                _check_length(seconds := max(seconds, length / SAMPLE_RATE))
                first = np.concatenate(blocks)[:WINDOW].copy()
                return Sound(first, replace(recording, seconds=seconds), recording.tracks, notes)
    return Sound(_long_enough(np.concatenate(blocks)), None, recording.tracks, (*notes, *losses.notes()))


def _samples(given: Any) -> Samples:
    """soundfile and librosa put the rate last, and SciPy and Gradio first."""
    pair = sorted(given, key=lambda each: not isinstance(each, np.ndarray)) if isinstance(given, tuple) else []
    if len(pair) != 2 or not isinstance(pair[0], np.ndarray) or not isinstance(pair[1], int | float | np.number):
        raise RequestError("The recording must be a file, or a NumPy array with its rate, as (samples, 16000).")
    rate = checked_count(np.asarray(pair[1]).item(), "The sample rate", LOWEST_RATE, HIGHEST_RATE)
    _check_length(max(pair[0].shape, default=0) / rate)
    return from_array(pair[0], rate, SAMPLE_RATE)


def _check_length(seconds: float) -> None:
    if seconds > 3600 * MAX_HOURS + PADDING_SECONDS:
        raise too_long(3600 * MAX_HOURS)


def _long_enough(samples: Samples) -> Samples:
    if len(samples) < MIN_SECONDS * SAMPLE_RATE:
        raise RequestError(f"The recording is too short: at least {MIN_SECONDS} s is needed.")
    return samples
