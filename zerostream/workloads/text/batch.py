"""Many replies at once."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from torch import Tensor

from optim import Options, kernels
from optim.batching.buckets import BUCKETS
from optim.batching.plan import places, upload
from optim.layers.sampling import INVALID
from optim.quantisation.weight_only import FP8Linear
from zerostream.core.errors import RunError
from zerostream.core.events import Ending
from zerostream.workloads.batch import FIRST_ROOM, SLOTS, Batch, BatchedSession
from zerostream.workloads.readback import NOT_FINITE, Readback
from zerostream.workloads.text.grammar import Matcher
from zerostream.workloads.text.model import TextConfig, TextNetwork
from zerostream.workloads.text.reply import Reply, TextChunk

MASK_THREADS = 32
MASK_WAIT = 0.001
"""Seconds. How long a step that has nothing else to do waits for a mask."""
PROMPT_SLACK = 0.5
"""Seconds. Before each piece of a prompt with more uncached rows than a step has, listeners who are nearer than this to
being due go first. A shorter prompt does not wait: among new listeners, one of them is nearly always that near."""


class BatchedReply(BatchedSession):
    """With a `matcher`, it takes a step only when another thread has worked out which tokens may come next."""

    batch: TextBatch

    def __init__(self, batch: TextBatch, reply: Reply, options: Options, matcher: Matcher | None = None) -> None:
        super().__init__(batch, request := reply.request, options)
        self.reply, self.matcher, self.drawn = reply, matcher, 0
        prompt = np.full((2, len(request.prompt)), SLOTS, np.int64)
        prompt[0] = request.prompt
        if request.sampling.repetition_penalty != 1:
            seen = np.zeros(batch.vocabulary, np.bool_)
            seen[prompt[0]] = True
            self.seen = upload(seen, batch.device)
        self.counts: Tensor | None = None
        if request.presence_penalty or request.frequency_penalty:
            self.counts = torch.zeros(batch.vocabulary, dtype=torch.int32, device=batch.device)
        self.mask: Future[bytes] | None = batch.threads.submit(matcher.begin) if matcher else None
        salt = ascii(request.cache_salt).encode()
        batch.join(self, len(request.prompt) + min(request.max_steps, FIRST_ROOM), batch.paging.held(prompt, salt))
        self.apart(self._start, prompt, salt)

    @property
    def ready(self) -> bool:
        if self.matcher and not (self.mask and self.mask.done() and self.apart(self.mask.result)):
            return False
        return not self.ended and self.drawn < self.request.max_steps

    @property
    def slack(self) -> float:  # type: ignore[override]
        long = self.prompt is not None and len(self.request.prompt) - self.cached_tokens > BUCKETS[-1]
        return PROMPT_SLACK if long else 0.0

    def ending(self) -> Ending:
        self.account()
        unsent = "".join(each.text for each in self.events if isinstance(each, TextChunk))
        self.reply.cached_tokens = self.cached_tokens
        return Ending("cancelled", {**self.reply.ending().details, "text": self.reply.text.removesuffix(unsent)})

    def take(self, token: int) -> None:
        if token == INVALID:
            return self.end(RunError(NOT_FINITE))
        self.reply.cached_tokens = self.cached_tokens
        self.events += self.reply.events(token)
        self.ended = self.reply.over
        if self.matcher and not self.ended:
            self.mask = self.batch.threads.submit(self.matcher.advance, token)

    def _start(self, prompt: np.ndarray, salt: bytes) -> None:
        batch, request = self.batch, self.request
        batch.start(self, prompt, request.seed, [request.sampling], salt)
        draw = batch.draws[0, self.slot]
        draw["bias"] = batch.no_end.data_ptr() if request.fixed_length else 0
        draw["counts"], draw["allowed"] = 0 if self.counts is None else self.counts.data_ptr(), 0
        for name in ("presence_penalty", "frequency_penalty", "min_p"):
            draw[name] = getattr(request, name)


class TextBatch(Batch[BatchedReply]):
    """Each step is queued before the last one's tokens are read, so that the GPU never waits for the host."""

    def __init__(self, config: TextConfig, model: TextNetwork, options: Options) -> None:
        super().__init__(model.decoder, config.capacity, options)
        self.decoder.fp8_activations = options.fp8_activations and isinstance(model.decoder.layers[0].qkv, FP8Linear)
        self.table, self.head = model.table, model.table if model.head is None else model.head
        self.vocabulary, self.own_bytes = config.vocabulary, 5 * config.vocabulary
        self.last = torch.zeros(SLOTS + 1, dtype=torch.int64, device=self.device)
        self.no_end = torch.zeros(config.vocabulary, device=self.device)
        self.no_end[list(config.end_tokens)] = -torch.inf
        self.text_ids[:] = -1
        self.threads = ThreadPoolExecutor(MASK_THREADS, "zerostream-mask")
        self._masks: Tensor | None = None
        self._unread: tuple[list[BatchedReply], Readback] | None = None

    def embed(self, text_ids: Tensor, sources: Tensor) -> Tensor:
        return self.table[torch.where(text_ids < 0, self.last[sources], text_ids)]

    def draw(self, draws: Tensor, traced: bool) -> tuple[Tensor, ...]:
        run, (rows, slots) = kernels.for_tensor(draws, "batched"), places(draws)
        logits = run.matmul(self.hidden[rows], self.head)
        self.last[slots] = tokens = run.sample(logits, draws[0])
        return (tokens, logits) if traced else (tokens,)

    def advance(self, sessions: Sequence[BatchedReply]) -> None:
        ready = [session for session in sessions if session.ready]
        if not (ready or self._unread):
            wait([session.mask for session in sessions if session.mask], MASK_WAIT, FIRST_COMPLETED)
        if masks := {session.slot: np.frombuffer(session.mask.result(), np.int32) for session in ready if session.mask}:
            self._masks = sent = upload(np.stack(list(masks.values())), self.device)
            self.draws["allowed"][0, list(masks)] = sent.data_ptr() + sent[0].nbytes * np.arange(len(masks))
        step = self.launch(ready)
        earlier, self._unread = self._unread, step and (step[0], Readback(step[2][0]))
        if step:
            for session in step[0]:
                session.drawn, session.mask = session.drawn + 1, None
            if (traced := step[0][0].traced) is not None:
                traced.append(tuple(result[:1] for result in step[2]))
        if earlier:
            for session, token in zip(earlier[0], earlier[1].wait().tolist(), strict=False):
                if not session.ended:
                    session.apart(session.take, token)

    def leave(self, session: BatchedReply) -> None:
        super().leave(session)
        session.counts = session.matcher = None
