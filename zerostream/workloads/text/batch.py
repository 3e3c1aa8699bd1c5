"""Many replies at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optim import Options, kernels
from optim.batching.plan import places, upload
from optim.layers.sampling import INVALID
from zerostream.core.errors import RunError
from zerostream.core.events import Ending
from zerostream.workloads.batch import FIRST_ROOM, SLOTS, Batch, BatchedSession
from zerostream.workloads.readback import NOT_FINITE, Readback
from zerostream.workloads.text.model import TextConfig, TextNetwork
from zerostream.workloads.text.reply import Reply, TextChunk


class BatchedReply(BatchedSession):
    def __init__(self, batch: TextBatch, reply: Reply, options: Options) -> None:
        super().__init__(batch, request := reply.request, options)
        self.reply, self.drawn = reply, 0
        prompt = np.array((request.prompt, request.prompt), np.int64)
        if request.sampling.repetition_penalty != 1:
            seen = np.zeros(batch.own_bytes, np.bool_)
            seen[prompt[0]] = True
            self.seen = upload(seen, batch.device)
        batch.join(self, len(request.prompt) + min(request.max_steps, FIRST_ROOM))
        prompt[1] = SLOTS
        self.apart(batch.start, self, prompt, request.seed, [request.sampling])
        batch.draws["bias"][0, self.slot] = batch.no_end.data_ptr() if request.fixed_length else 0

    def ending(self) -> Ending:
        self.account()
        details, unsent = (
            self.reply.ending().details,
            [each.text for each in self.events if isinstance(each, TextChunk)],
        )
        return Ending("cancelled", {**details, "text": self.reply.text.removesuffix("".join(unsent))})

    def take(self, token: int) -> None:
        if token == INVALID:
            return self.end(RunError(NOT_FINITE))
        self.events += self.reply.events(token)
        self.ended = self.reply.over


class TextBatch(Batch[BatchedReply]):
    """Each step is queued before the last one's tokens are read, so that the GPU never waits for the host."""

    def __init__(self, config: TextConfig, model: TextNetwork, options: Options) -> None:
        super().__init__(model.decoder, config.capacity, options)
        self.table, self.head = model.table, model.table if model.head is None else model.head
        self.own_bytes = config.vocabulary
        self.last = torch.zeros(SLOTS + 1, dtype=torch.int64, device=self.device)
        self.no_end = torch.zeros(config.vocabulary, device=self.device)
        self.no_end[list(config.end_tokens)] = -torch.inf
        self.text_ids[:] = -1
        self._unread: tuple[list[BatchedReply], Readback] | None = None

    def embed(self, text_ids: Tensor, sources: Tensor) -> Tensor:
        return self.table[torch.where(text_ids < 0, self.last[sources], text_ids)]

    def draw(self, draws: Tensor, traced: bool) -> tuple[Tensor, ...]:
        run, (rows, slots) = kernels.for_tensor(draws, "batched"), places(draws)
        logits = run.matmul(self.hidden[rows], self.head)
        self.last[slots] = tokens = run.sample(logits, draws[0])
        return (tokens, logits) if traced else (tokens,)

    def advance(self, sessions: Sequence[BatchedReply]) -> None:
        step = self.launch([each for each in sessions if not each.ended and each.drawn < each.request.max_steps])
        earlier, self._unread = self._unread, step and (step[0], Readback(step[2][0]))
        if step:
            for session in step[0]:
                session.drawn += 1
            if (traced := step[0][0].traced) is not None:
                traced.append(tuple(result[:1] for result in step[2]))
        if earlier:
            for session, token in zip(earlier[0], earlier[1].wait().tolist(), strict=False):
                if not session.ended:
                    session.apart(session.take, token)
