"""From a request's sound to its passages. A long recording is read on a thread, a little ahead of the model."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from queue import Empty, Queue

import numpy as np
import torch

from zerostream.core import threads
from zerostream.media.decoding_process import decoded_apart
from zerostream.media.recordings import BLOCK_SECONDS, PADDING_SECONDS, Losses, Recording, Samples
from zerostream.workloads.transcription.features import LogMel
from zerostream.workloads.transcription.parameters import MAX_HOURS
from zerostream.workloads.transcription.passages import WINDOW, Passage, spoken, unbroken
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

AHEAD = 4
"""Passages that are read and not yet begun."""
PEAK_SECONDS = 1800
"""Without detection, so much of the recording is read twice, the first time for the peak of its spectrogram."""


@dataclass(eq=False)
class Reading:
    """One pass over a recording, or over mono samples at 16 kHz."""

    sound: Recording | Samples = field(repr=False)
    vad: bool
    bands: int
    """Those of the spectrogram."""
    losses: Losses = field(default_factory=Losses)
    overlong: bool = False
    """It went on past the limit, though its header did not say so."""
    stopped: bool = False

    def passages(self) -> Generator[Passage, None, None]:
        peak = None
        if not self.vad and (isinstance(self.sound, Recording) or len(self.sound) > WINDOW):
            with closing(self._blocks(PEAK_SECONDS, Losses())) as blocks:
                peak = LogMel(self.bands, torch.device("cpu")).peak(blocks)
        with closing(self._blocks(3600 * MAX_HOURS + PADDING_SECONDS, self.losses)) as blocks:
            yield from spoken(blocks) if self.vad else unbroken(blocks, peak)

    def _blocks(self, seconds: float, losses: Losses) -> Generator[Samples, None, None]:
        """Samples beyond full scale turn the rest down. Some programs write floats at the scale of integers."""
        left, peak, self.overlong = round(seconds * SAMPLE_RATE), 1.0, False
        with closing(self._decoded(losses)) as blocks:
            for block in takewhile(lambda _: not self.stopped, blocks):
                peak = max(peak, float(np.abs(block).max(initial=0)))
                yield block[:left] / peak if peak > 1 else block[:left]
                if (left := left - len(block)) < 0:
                    self.overlong = True
                    return

    def _decoded(self, losses: Losses) -> Generator[Samples, None, None]:
        if isinstance(sound := self.sound, Recording):
            return decoded_apart(sound, SAMPLE_RATE, losses)
        size = WINDOW if len(sound) <= WINDOW else BLOCK_SECONDS * SAMPLE_RATE
        return (sound[start : start + size] for start in range(0, len(sound), size))


class ReadAhead(Iterator[Passage | None]):
    """Gives each passage, or None if the next is not ready: it never waits. Its thread starts when first asked."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self._ready = reading, Queue[Passage | BaseException](AHEAD)
        self._started = False

    def __next__(self) -> Passage | None:
        if not self._started:
            self._started = True
            threads.start("zerostream-reading", self._read, self.close)
        try:
            found = self._ready.get_nowait()
        except Empty:
            return None
        if isinstance(found, BaseException):
            raise found
        return found

    def close(self) -> None:
        self.reading.stopped = True
        with suppress(Empty):
            while True:
                self._ready.get_nowait()

    def _read(self) -> None:
        last: BaseException = StopIteration()
        try:
            with closing(self.reading.passages()) as passages:
                for passage in takewhile(lambda _: not self.reading.stopped, passages):
                    self._ready.put(passage)
        except Exception as error:
            last = error
        self._ready.put(last)
