"""What a caller sends to a call, and what comes back. All of it is plain data.

Times in seconds are positions in the caller's audio. A `tag` is the caller's own, and returns in any `Problem`.
"""

from __future__ import annotations

import secrets
from dataclasses import asdict, dataclass, field
from typing import Any

from zerostream.core.events import Delivery
from zerostream.core.receipt import Receipt
from zerostream.pipelines.conversation.settings import CallSettings
from zerostream.workloads.speech.audio import AudioChunk


def new_id(prefix: str = "item") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Item:
    """An entry of the history."""

    role: str
    """`system`, `user` or `assistant`; `call` for a call of a tool, and `tool` for its result."""
    text: str = ""
    """Of a call, its arguments as JSON."""
    id: str = field(default_factory=new_id)
    call_id: str = ""
    name: str = ""
    status: str = "completed"
    seconds: float | None = None
    """How long it is, if it was spoken."""
    unheard: str = ""
    """What followed `text` in an answer that was interrupted."""


# From the caller.


@dataclass(frozen=True)
class Command:
    tag: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Hear(Command):
    audio: bytes = field(repr=False)
    format: str = "pcm"
    rate: int = 24_000


@dataclass(frozen=True)
class Configure(Command):
    settings: CallSettings


@dataclass(frozen=True)
class Commit(Command):
    """End the turn now."""


@dataclass(frozen=True)
class Clear(Command):
    """Drop the audio since the last turn."""


@dataclass(frozen=True)
class Add(Command):
    item: Item
    after: str | None = None
    """An item's id, or `root` for the start. The default is the end."""


@dataclass(frozen=True)
class Delete(Command):
    item_id: str


@dataclass(frozen=True)
class Retrieve(Command):
    item_id: str


@dataclass(frozen=True)
class Truncate(Command):
    """The caller has heard only so much of an answer."""

    item_id: str
    seconds: float


@dataclass(frozen=True)
class Respond(Command):
    settings: CallSettings | None = None
    """For this answer alone."""
    about: Any = None
    """It returns in `AnswerStarted`."""
    items: tuple[Item, ...] | None = None
    """To be answered in place of the history."""
    kept: bool = True
    """Whether the answer goes into the history."""


@dataclass(frozen=True)
class Interrupt(Command):
    """Stop the answer that is being made."""

    answer_id: str | None = None
    playing: bool = False
    """Also one that is only being played, and with no `Problem` if there is none."""


# To the caller.


@dataclass(frozen=True)
class CallStarted:
    seconds: float
    """How long it may last."""


@dataclass(frozen=True)
class SpeechStarted:
    """Stop playing."""

    item_id: str
    seconds: float


@dataclass(frozen=True)
class SpeechStopped:
    item_id: str
    seconds: float


@dataclass(frozen=True)
class ItemAdded:
    """A turn that was spoken has no text until it is `Transcribed`."""

    item: Item
    previous_id: str | None
    committed: bool = False


@dataclass(frozen=True)
class Words:
    """More of a turn's transcript."""

    item_id: str
    text: str


@dataclass(frozen=True)
class Transcribed:
    item_id: str
    text: str
    seconds: float
    """The turn's length."""
    error: str | None = None


@dataclass(frozen=True)
class Acknowledged:
    """`item` is the one that `command` named, as it now is."""

    command: Command
    item: Item | None = None


@dataclass(frozen=True)
class AnswerStarted:
    answer_id: str
    about: Any = None


@dataclass(frozen=True)
class OutputStarted:
    """An answer's words, or one of its calls of tools."""

    item: Item
    previous_id: str | None = None


@dataclass(frozen=True)
class AnswerText:
    text: str


@dataclass(frozen=True)
class AnswerSound(Delivery):
    chunk: AudioChunk


@dataclass(frozen=True)
class OutputDone:
    item: Item


@dataclass(frozen=True)
class TurnReceipt:
    """The three stages run one after another from `work_ms`, which is at a pause, and so beside the detection."""

    detection: str
    """What ended the turn: `server_vad`, `semantic_vad`, `manual` or `length`."""
    detection_ms: float
    """This and the next two count from the last sound of speech or, with none, from the request for an answer."""
    work_ms: float
    answered_ms: float | None
    """To the first sound sent, or the first text where there is no sound."""
    transcription_ms: float | None
    first_token_ms: float | None
    first_sound_ms: float | None
    seed: int
    forgotten_items: int
    """How many the history has lost so far, to fit the context."""
    receipts: dict[str, Receipt]
    """Of each model that ran to its end."""

    def to_json(self) -> dict[str, Any]:
        receipts = {name: receipt.to_json() for name, receipt in self.receipts.items()}
        engaged = {name: receipt.engaged for name, receipt in self.receipts.items()}
        return {**asdict(self), "engaged": engaged, "receipts": receipts}


@dataclass(frozen=True)
class AnswerDone:
    answer_id: str
    status: str
    """`completed`, `incomplete`, `cancelled` or `failed`."""
    reason: str | None
    """`max_output_tokens`, `turn_detected`, `client_cancelled`, or what went wrong."""
    items: tuple[Item, ...]
    receipt: TurnReceipt


@dataclass(frozen=True)
class Problem:
    """A command was refused, and the call goes on."""

    code: str
    message: str
    tag: str | None = None


@dataclass(frozen=True)
class CallEnded:
    code: str
    message: str
