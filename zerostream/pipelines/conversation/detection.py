"""Silero for many calls at once: the frames that arrive together share one call of the model."""

from __future__ import annotations

import asyncio
from functools import cache

import numpy as np
from numpy.typing import NDArray

from zerostream.media.recordings import Samples
from zerostream.workloads.transcription.voice_activity import VoiceDetector, feed_together

GATHER_SECONDS = 0.004
"""The least time between two calls of the model, which costs little more for fifty frames than for one."""


class DetectionBatch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._last = loop, 0.0
        self._waiting: list[tuple[VoiceDetector, Samples, asyncio.Future[NDArray[np.float32]]]] = []

    def feed(self, detector: VoiceDetector, samples: Samples) -> asyncio.Future[NDArray[np.float32]]:
        if not self._waiting:
            self._loop.call_at(self._last + GATHER_SECONDS, self._run)
        self._waiting.append((detector, samples, reply := self._loop.create_future()))
        return reply

    def _run(self) -> None:
        (detectors, pieces, replies), self._waiting = zip(*self._waiting, strict=True), []
        self._last = self._loop.time()
        try:
            for reply, found in zip(replies, feed_together(detectors, pieces), strict=True):
                if not reply.done():
                    reply.set_result(found)
        except Exception as error:
            for reply in replies:
                if not reply.done():
                    reply.set_exception(error)


@cache
def batch_of(loop: asyncio.AbstractEventLoop) -> DetectionBatch:
    return DetectionBatch(loop)
