"""The batched codec on a stream of its own: frames of many sessions in, and chunks of audio out."""

from __future__ import annotations

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optim.batching.buckets import bucket
from optim.batching.plan import upload
from zerostream.core.errors import RunError
from zerostream.workloads.batch import Batch, BatchedSession
from zerostream.workloads.readback import Readback
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.codec.batched import BatchedCodec, pack
from zerostream.workloads.speech.text_feed import TextFeed

MAX_FRAMES = 256
BUCKETS = (32, MAX_FRAMES)
"""Two are enough, since the kernels skip the padding."""
CALLS = 2
"""In one step. Streams that began together end their chunks together, and must not hold up a newcomer's."""
NOT_FINITE = (
    "The audio is not finite: the codec's weights are damaged, or its values overflowed. "
    "The single path, or the dtype float32, has a wider range."
)

Labels = dict[str, Any] | None
"""The other fields of an `AudioChunk`. None marks frames that are only taken in, and not heard."""


class Track:
    """One session's way through the codec. A `reference` [F, 16] comes first, so that the rest is its sequel."""

    def __init__(self, session: BatchedSession, vocoder: BatchedVocoder, reference: np.ndarray | None) -> None:
        self.session: BatchedSession | None = session
        self.codes = [] if reference is None else list(reference)
        with vocoder.aside():
            self.state: Tensor | None = vocoder.codec.new_state()
        self.due = deque[tuple[int, Labels]](
            (min(MAX_FRAMES, left), None) for left in range(len(self.codes), 0, -MAX_FRAMES)
        )
        """The sizes of the chunks that are next. Their frames are in `codes`, or will be after one more step."""
        self.frames = self.age = self.decoding = self._cut = 0
        """Frames added, frames sent to the codec, and chunks that are still there."""
        self.anchor: list[np.ndarray] = []
        self.anchored = 0
        """So many of the first frames are kept in `anchor`."""

    @property
    def idle(self) -> bool:
        return not (self.due or self.decoding)

    def add(self, frame: np.ndarray) -> None:
        self.codes.append(frame)
        self.frames += 1
        if self.frames <= self.anchored:
            self.anchor.append(frame)

    def cut(self, script: TextFeed) -> None:
        """End a chunk at the script's latest frame."""
        if script.made > self._cut:
            self.due.append((script.made - self._cut, script.labels))
            self._cut = script.made


class BatchedVocoder:
    def __init__(self, batch: Batch[Any], codec: BatchedCodec, seeded: bool) -> None:
        self.batch, self.codec, self.seeded = batch, codec, seeded
        self._decode = batch.graphed(codec.decode)
        self._stream = torch.cuda.Stream(batch.device) if batch.device.type == "cuda" else None
        self._running: deque[tuple[list[tuple[Track, np.ndarray, Labels]], Readback, Any]] = deque()

    def aside(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def launch(self, tracks: list[Track]) -> None:
        """Start on the next chunk of each, as far as there is room. Those who have had the least sound go first."""
        ready = sorted(
            (track for track in tracks if len(track.codes) >= track.due[0][0]), key=lambda track: track.frames
        )
        for _ in range(CALLS):
            taken, left, room = [], [], MAX_FRAMES
            for track in ready:
                if track.due[0][0] <= room:
                    taken.append(track)
                    room -= track.due[0][0]
                else:
                    left.append(track)
            if taken:
                self._call(taken, MAX_FRAMES - room)
            ready = left
            if sum(track.due[0][0] for track in left) < MAX_FRAMES // 2:  # they can share the next step's call
                break

    def collect(self, wait: bool) -> None:
        """Hand over the chunks that are done. Short ones are waited for, as their listeners have little in hand."""
        running = self._running
        while running and (wait or len(running) > CALLS or running[0][2] is None or running[0][2].query()):
            (chunks, readback, _), wait = running.popleft(), False
            samples, start = readback.wait().numpy(), 0
            for track, codes, labels in chunks:
                heard, start = samples[start : start + len(codes)].ravel(), start + len(codes)
                track.decoding -= 1
                if labels is None or track.session is None or track.session.ended:
                    continue
                if np.isfinite(heard).all():
                    chunk = AudioChunk(len(codes), heard.clip(-1, 1), codes, seeded=self.seeded, **labels)
                    track.session.events.append(chunk)
                else:
                    track.session.end(RunError(NOT_FINITE))

    def warm(self) -> None:
        with self.aside():
            for size in reversed(BUCKETS):
                self._decode(upload(pack([], size), self.batch.device), self.batch.options.fusion)

    def _call(self, tracks: list[Track], frames: int) -> None:
        chunks, pieces = [], []
        for track in tracks:
            size, labels = track.due.popleft()
            codes, track.codes = np.array(track.codes[:size]), track.codes[size:]
            assert track.state is not None
            chunks.append((track, codes, labels))
            pieces.append((codes, track.age, track.state))
            track.age, track.decoding = track.age + size, track.decoding + 1
        with self.aside():
            plan = upload(pack(pieces, bucket(frames, self.batch.device, BUCKETS)), self.batch.device)
            readback = Readback(self._decode(plan, self.batch.options.fusion)[:frames])
        # A long call is never waited for: the host would be late with the next step.
        urgent = frames <= 2 * BUCKETS[0] and len(chunks[0][1]) <= 2
        self._running.append((chunks, readback, self._stream.record_event() if self._stream and not urgent else None))
