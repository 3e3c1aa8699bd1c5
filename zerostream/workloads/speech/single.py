"""One speech request on the one-row path: its frames, gathered into chunks and sent through the codec."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, repeat

import numpy as np
from torch import Tensor

from optim import Options
from zerostream.core.engine import Session, Steps
from zerostream.core.events import Ending, Status, Step
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.codec.vocoder import Vocoder
from zerostream.workloads.speech.frames import Frame
from zerostream.workloads.speech.request import SpeechRequest
from zerostream.workloads.speech.text_feed import TextFeed


class SpeechSession(Session):
    """The codec runs on across segments as if they were one, so there is no click between them."""

    request: SpeechRequest

    def __init__(
        self,
        request: SpeechRequest,
        options: Options,
        script: TextFeed,
        frames: Generator[Frame | None, None, None],
        vocoder: Vocoder,
        upload: Callable[[np.ndarray], Tensor],
        seeded: bool,
    ) -> None:
        self.script, self.vocoder, self.seeded = script, vocoder, seeded
        self._decoding: list[Callable[[], AudioChunk]] = []
        self._starved = False
        super().__init__(request, options, self._speak(frames, upload))

    @property
    def waiting(self) -> bool:
        return self._starved and self.script.waiting

    def send(self, message: object) -> None:
        self.script.send(message) if self.request.open_text else super().send(message)

    def ending(self) -> Ending:
        return Ending("cancelled", self.script.ending().details)

    def _speak(self, frames: Generator[Frame | None, None, None], upload: Callable[[np.ndarray], Tensor]) -> Steps:
        voice = self.request.voice
        try:
            if voice and voice.codes is not None:
                self.vocoder.prime(upload(voice.codes), self.options, self)
            with closing(frames):
                yield from self._chunks(frames)
        finally:
            self.vocoder.reset(self)
        return self.script.ending()

    def _chunks(self, frames: Iterator[Frame | None]) -> Iterator[Step | Status | AudioChunk | None]:
        """Chunks have the same sizes at any pace of the text, since the codec's rounding follows their size."""
        request, script, vocoder = self.request, self.script, self.vocoder
        sizes = chain(request.chunk_frames, repeat(request.chunk_frames[-1]))
        size, codes = next(sizes), list[Tensor]()

        def decode() -> None:
            labels = {"seeded": self.seeded, **script.labels}
            self._decoding.append(vocoder.begin(codes, size, self.options, self, **labels))

        for frame in frames:
            if codes or frame is None:  # two frames on, the last chunk is ready
                yield from self._decoded()
            self._starved = frame is None
            if frame is None:
                yield None
                continue
            codes.append(frame.codes)
            yield script.announce() or Step()
            if len(codes) == size:
                yield from self._decoded()
                decode()
                if script.made == size or not vocoder.overlaps(self.options):
                    yield from self._decoded()
                size, codes = next(sizes), []
        yield from self._decoded()
        if codes:
            decode()
            yield from self._decoded()

    def _decoded(self) -> Iterator[AudioChunk]:
        if self._decoding:
            yield self._decoding.pop()()
