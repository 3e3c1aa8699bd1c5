"""Many speech requests at once: the talker and the predictor. `batched_vocoder` makes their sound."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim import Options, kernels
from optim.batching.buckets import BUCKETS
from optim.batching.decoder import BatchedDecoder
from optim.batching.plan import places, upload
from optim.layers.sampling import INVALID
from zerostream.core.errors import RunError
from zerostream.core.events import Ending
from zerostream.workloads.batch import FIRST_ROOM, SLOTS, STEP, Batch, BatchedSession
from zerostream.workloads.readback import NOT_FINITE, Readback
from zerostream.workloads.speech.codec.batched import BatchedCodec
from zerostream.workloads.speech.codec.batched_vocoder import MAX_FRAMES, BatchedVocoder, Track
from zerostream.workloads.speech.codec.model import Codec
from zerostream.workloads.speech.config import CODEBOOKS, Ids
from zerostream.workloads.speech.frames import FrameLoop
from zerostream.workloads.speech.model import SpeechNetwork
from zerostream.workloads.speech.prompt import Encoder
from zerostream.workloads.speech.request import CAPACITY, SpeechRequest
from zerostream.workloads.speech.text_feed import TextFeed

TEXT_BLOCK = 256
"""Text is embedded this many ids at a time, when one of them is first needed. So each id has one vector."""
MAX_AWAITED_STREAMS = 32
"""With up to this many streams the host has time to wait for the talker, so that newcomers can catch the next step."""
PREBUFFER = {64: 3, 256: 7}
"""Among more than so many streams, the frames that a stream's first sound waits for, so that they outlast a step's
jitter until the next chunk comes."""


class Tables:
    """What the batches of one engine share, whatever their switches."""

    def __init__(
        self, model: SpeechNetwork, codec: Codec, loop: FrameLoop, ids: Ids, encode: Encoder | None, seeded: bool
    ) -> None:
        self.model, self.ids, self.encode, self.seeded, table = model, ids, encode, seeded, model.first_table
        self.audio_only, self.audio_or_end = loop.audio_only, loop.audio_or_end
        self.codec = BatchedCodec(
            codec, torch.float16 if table.is_cuda and table.element_size() == 2 else torch.float32
        )
        self.projected = [model.to_predictor(rows) for rows in (table, *model.rest_tables.split(model.codebook_size))]
        self.texts = table.new_empty(len(model.text_table), table.shape[1])
        self._embedded: set[int] = set()

    def embedded(self, ids: Sequence[int]) -> Sequence[int]:
        """`ids`, once `texts` has their rows."""
        for block in {each // TEXT_BLOCK for each in ids} - self._embedded:
            rows = torch.arange(block * TEXT_BLOCK, min((block + 1) * TEXT_BLOCK, len(self.texts)))
            self.texts[block * TEXT_BLOCK :][: len(rows)] = self.model.embed_text(rows)
            self._embedded.add(block)
        return ids


class BatchedSpeech(BatchedSession):
    batch: SpeechBatch
    request: SpeechRequest

    def __init__(self, batch: SpeechBatch, request: SpeechRequest, options: Options) -> None:
        super().__init__(batch, request, options)
        self.script, voice = TextFeed(request, batch.tables.encode), request.voice
        self.track = Track(self, batch.vocoder, voice.codes if voice else None)
        self.voiced: Tensor | None = None
        """The sound side of its whole prompt, where that has more than ids."""
        self._reference = voice.codes if voice else None
        self._sizes = (min(size, MAX_FRAMES) for size in chain(request.chunk_frames, repeat(request.chunk_frames[-1])))
        self._chunk_end = next(self._sizes)
        self.seen = torch.empty(len(batch.model.first_table), dtype=torch.bool, device=batch.device)
        rows, cap = (len(request.prompt), request.segments[0].cap) if request.segments else (0, FIRST_ROOM)
        batch.join(self, rows + min(request.max_steps, cap, FIRST_ROOM))

    @property
    def waiting(self) -> bool:
        return self.script.waiting and self.prompt is None and self.track.idle and not self.events

    @property
    def prebuffer(self) -> int:  # type: ignore[override]
        crowd = 0 if self.script.waiting else self.batch.streams
        return max((frames for streams, frames in PREBUFFER.items() if crowd > streams), default=0)

    def send(self, message: object) -> None:
        self.script.send(message) if self.request.open_text else super().send(message)

    def ending(self) -> Ending:
        self.account()
        return Ending("cancelled", self._ending().details)

    def _ending(self) -> Ending:
        ending = self.script.ending()
        return replace(ending, details={**ending.details, "cached_tokens": self.cached_tokens})

    def prepare(self) -> bool:
        """Set its slot up for the next step, and say whether it can take one."""
        script, batch = self.script, self.batch
        if self.ended or self.prompt is not None:
            return not self.ended
        if script.over or script.waiting:
            if not script.over:
                return False
            self.track.cut(script)
            if self.track.idle:
                self.end(self._ending())
            return False
        if not script.speaking:
            return self.track.frames == script.made and self._begin()  # the next prompt may need the last frames
        text_id = script.text_id
        batch.text_ids[self.slot] = batch.pad_id if text_id is None else batch.tables.embedded([text_id])[0]
        batch.biases[self.slot] = batch.audio_or_end if script.may_end else batch.audio_only
        return True

    def take(self, first: int) -> bool:
        """The first code of a frame. Says whether it is one, and not the end of a segment."""
        script = self.script
        if first == self.batch.end_id:
            script.end_segment()
            return False
        self.track.anchored += script.anchoring
        script.advance()
        self.events.append(script.announce() or STEP)
        if script.made == self._chunk_end:
            self.track.cut(script)
            self._chunk_end += next(self._sizes)
        return True

    def _begin(self) -> bool:
        batch, request, script = self.batch, self.request, self.script
        if self.track.anchor:
            self._reference = np.stack(self.track.anchor)
        prompt = script.begin()
        rows = np.array((batch.tables.embedded(prompt.text_ids), prompt.codec_ids), np.int64)
        rows[1] += batch.first_codes
        if request.voice or self._reference is not None:
            self.voiced = sounds = batch.sounds[upload(rows[1].copy(), batch.device)]
            if request.voice:
                sounds[prompt.speaker_row] += upload(request.voice.embedding, batch.device).to(sounds.dtype)
            if self._reference is not None:
                sounds[-len(self._reference) :] += batch.model.embed_frames(upload(self._reference, batch.device))
                codes = np.full((CODEBOOKS, len(prompt)), -1)  # a page's key must cover these too
                codes[:, -len(self._reference) :] = self._reference.T
                rows = np.vstack((rows, codes))
        assert self.seen is not None
        self.seen.zero_()
        voice = request.voice.embedding.tobytes() if request.voice else b""
        salt = ascii((request.cache_salt, prompt.speaker_row)).encode() + voice
        batch.start(self, rows, script.seed, [request.sampling, request.predictor_sampling or request.sampling], salt)
        batch.biases[self.slot] = batch.audio_only
        return True


class SpeechBatch(Batch[BatchedSpeech]):
    """The next step needs only this one's first codes, so the host queues it while the predictor draws the rest."""

    samplers = 2
    width = 512  # on an H100 a frame costs a tenth less than among 256, and a step is still a third of its length

    def __init__(self, model: SpeechNetwork, tables: Tables, options: Options) -> None:
        super().__init__(model.talker, CAPACITY, options)
        self.model, self.tables, ids, codec = model, tables, tables.ids, tables.codec
        self.vocoder, self.own_bytes = BatchedVocoder(self, codec, tables.seeded), codec.new_state().nbytes
        self.predictor = BatchedDecoder(model.predictor, CODEBOOKS, fused=options.fusion)
        self.predicting = self.graphed(self.predict, "predictor_graph")
        self.biases = self.draws["bias"][0]
        self.audio_only, self.audio_or_end = tables.audio_only.data_ptr(), tables.audio_or_end.data_ptr()

        table = model.first_table
        # What a row adds to its text: a slot's last frame, a row of a `voiced` prompt, nothing, or a codec id's vector.
        self.first_codes = SLOTS + 1 + BUCKETS[-1] + 1
        self.sounds = F.pad(table, (0, 0, self.first_codes, 0))
        self.end_id, self.pad_id = ids.eos, tables.embedded([ids.text_pad])[0]
        self.streams = 0
        """In the latest step."""
        self._drawn: tuple[list[BatchedSpeech], Readback, Readback] | None = None
        self._unread: tuple[list[BatchedSpeech | None], Readback] | None = None

    def embed(self, text_ids: Tensor, sources: Tensor) -> Tensor:
        return self.tables.texts[text_ids] + self.sounds[sources]

    def piece(self, session: BatchedSpeech, inputs: np.ndarray, position: int, row: int) -> np.ndarray:
        if session.voiced is None:
            return inputs
        start, count = SLOTS + 1 + row, inputs.shape[1]
        self.sounds[start : start + count] = session.voiced[position : position + count]
        if position + count == len(session.voiced):
            session.voiced = None
        return np.stack((inputs[0], np.arange(start, start + count)))

    def draw(self, draws: Tensor, traced: bool) -> tuple[Tensor, ...]:
        run = kernels.for_tensor(draws, "batched")
        logits = run.matmul(self.hidden[places(draws)[0]], self.model.first_head.weight)
        first = run.sample(logits, draws[0])
        return (first, logits) if traced else (first,)

    def predict(self, draws: Tensor, first: Tensor, traced: bool) -> tuple[Tensor, ...]:
        """Each stream's codes [streams, 16] and, if `traced`, their logits. The frame is left in `sounds`."""
        run, model, (rows, slots) = kernels.for_tensor(draws, "batched"), self.model, places(draws)
        hidden, count = self.hidden[rows], len(first)
        if isinstance(linear := model.to_predictor, nn.Linear):
            hidden = run.matmul(hidden, linear.weight, None, linear.bias)
        cache = self.predictor.new_cache(count * CODEBOOKS)
        caches = cache.data_ptr() + torch.arange(count, device=self.device) * cache[0].nbytes
        positions = torch.arange(CODEBOOKS, device=self.device)[:, None].expand(-1, count).contiguous()
        codes, logits = [first], []
        for index, head in enumerate(model.rest_heads):
            x = self.tables.projected[index][codes[-1]]
            if index == 0:
                state = self.predictor(torch.cat((hidden, x)), caches.repeat(2), positions[:2].flatten())[count:]
            else:
                state = self.predictor(x, caches, positions[index + 1], packed=False)
            logits.append(run.matmul(state, head.weight))
            codes.append(run.sample(logits[-1], draws[1], index + 1))
        frames = torch.stack(codes, 1)
        starts = torch.arange(0, len(model.rest_tables), model.codebook_size, device=self.device)
        # Unlike `sum`, a bag is added up in one order at any size.
        rest = F.embedding_bag(frames[:, 1:].clamp_min(0) + starts, model.rest_tables, mode="sum")
        self.sounds[slots] = model.first_table[first] + rest
        return (frames, torch.stack(logits, 1)) if traced else (frames,)

    def advance(self, sessions: Sequence[BatchedSpeech]) -> None:
        self._read_firsts()
        if step := self.launch([session for session in sessions if session.apart(session.prepare)]):
            drawn, draws, (first, *first_logits) = step
            firsts, traced = Readback(first), drawn[0].traced
            codes, *rest_logits = self.predicting(draws, first, traced is not None)
            self._drawn = drawn, firsts, Readback(codes)
        self._read_frames()
        self.vocoder.launch([session.track for session in sessions if session.track.due and not session.ended])
        if step and len(drawn) <= MAX_AWAITED_STREAMS:
            self._read_firsts()
            if traced is not None and drawn[0].script.made > len(traced):
                traced.append((codes[0], first_logits[0][:1], rest_logits[0][0]))
        self.vocoder.collect(wait=not step)
        self.streams = len(sessions)

    def leave(self, session: BatchedSpeech) -> None:
        super().leave(session)
        session.voiced = session.track.state = session.track.session = None

    def warm(self) -> Iterator[Tensor]:
        for draws in super().warm():
            self.predicting(draws, draws.new_zeros(draws.shape[1]), False)
            yield draws
        if self.device.type == "cuda":
            self.tables.embedded(range(0, len(self.tables.texts), TEXT_BLOCK))
            self.vocoder.warm()

    def _read_firsts(self) -> None:
        if self._drawn:
            self._read_frames()  # in case the last step failed before it could
            (sessions, firsts, frames), self._drawn = self._drawn, None
            pairs = zip(sessions, firsts.wait().tolist(), strict=False)
            self._unread = (
                [each if not each.ended and each.apart(each.take, code) else None for each, code in pairs],
                frames,
            )

    def _read_frames(self) -> None:
        if self._unread is None:
            return
        (sessions, readback), self._unread = self._unread, None
        frames = readback.wait().numpy().copy()
        for session, frame, lowest in zip(sessions, frames, frames.min(1).tolist(), strict=False):
            if session and lowest == INVALID:
                session.end(RunError(NOT_FINITE))
            elif session and not session.ended:
                session.track.add(frame)
