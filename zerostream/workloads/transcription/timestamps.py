"""Whisper's rules for which token may come next, kept on the device so that a graph holds a whole step."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from optim import kernels
from optim.batching.plan import upload
from optim.kernels.whisper import CLOSED, FIELDS, FIRST, FORCED, LANGUAGE, OPENED, PHASES, TEXT, reference
from zerostream.workloads.transcription.rivals import Rival
from zerostream.workloads.transcription.vocabulary import TIMESTAMPS, Vocabulary


class TimestampRules:
    """A window is a run of segments, each a timestamp, some text and a later timestamp. Time never goes back.

    After the usual phases, each slot has one of its own for a rival's first draw. So other draws pay nothing for it.
    """

    def __init__(self, vocabulary: Vocabulary, device: torch.device, slots: int = 1) -> None:
        self.vocabulary, first = vocabulary, vocabulary.first_timestamp
        allowed = torch.zeros(PHASES, first + TIMESTAMPS, dtype=torch.bool)
        allowed[LANGUAGE, list(vocabulary.languages.values())] = True
        allowed[FIRST, first : first + vocabulary.latest_start + 1] = True
        allowed[OPENED : TEXT + 1, : vocabulary.end] = True
        allowed[TEXT : CLOSED + 1, first:] = allowed[OPENED:, vocabulary.end] = True
        allowed[:, list(vocabulary.suppressed)] = False
        self.allowed = torch.empty(PHASES + slots, allowed.shape[1], dtype=torch.bool, device=device)
        self.allowed[:PHASES] = allowed
        self.states = torch.zeros(slots, FIELDS, dtype=torch.int64, device=device)

    def begin(self, slot: int, key: int, temperature: float) -> None:
        phase = LANGUAGE if self.vocabulary.languages else FIRST
        state = np.array([0, phase, 0, key, round(temperature * 1e6), -1], np.int64)
        self.states[slot] = upload(state, self.states.device)

    def branch(self, slot: int, rival: Rival) -> None:
        """Go back to within a segment."""
        first, own = self.vocabulary.first_timestamp, PHASES + slot
        opened = next(token for token in reversed(rival.original.tokens[: rival.place]) if token >= first)
        self.allowed[own] = self.allowed[OPENED if rival.follows == opened else TEXT]
        self.allowed[own, rival.barred].fill_(False)
        self.states[slot] = upload(np.array([rival.follows, own, opened + 1, 0, 0, -1], np.int64), self.states.device)

    def force(self, slot: int, token: Tensor) -> None:
        self.states[slot, FORCED] = token

    def choose(self, logits: Tensor, slots: Tensor, kernel: bool = True) -> Tensor:
        """[rows, 3]: each one's token, its log-probability, and that of there being no speech."""
        run, vocabulary = kernels.for_tensor(logits, "whisper") if kernel else reference, self.vocabulary
        return run.choose(logits, self.states, slots, self.allowed, vocabulary.first_timestamp, vocabulary.no_speech)
