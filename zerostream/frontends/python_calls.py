"""The Python API's conversations: `zerostream.load("conversation").call(...)`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self

import numpy as np
import torch

from zerostream.core.errors import RequestError
from zerostream.core.requests import checked_count, checked_text
from zerostream.media.recordings import LOWEST_RATE, from_array, read_recording
from zerostream.pipelines.conversation import messages as m
from zerostream.pipelines.conversation.history import MAX_CHARACTERS
from zerostream.pipelines.conversation.pipeline import MAX_SECONDS, Conversation
from zerostream.pipelines.conversation.settings import CallSettings, ConversationParameters, checked_settings
from zerostream.pipelines.conversation.thinking import ChatServer
from zerostream.serving.service import Service
from zerostream.workloads.transcription.sound import HIGHEST_RATE
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

P = ParamSpec("P")


class LiveCall:
    """Iterate it for its events, with `for` or `async for`. Its methods never wait for the models, and suit any thread.

    Leaving a `with` block hangs up, and so does dropping the last reference to it.
    """

    def __init__(self, service: Service, server: ChatServer | None, given: ConversationParameters) -> None:
        self._service, self._server, self._given = service, server, given
        self.settings = self._checked(given)
        self._handle = service.start(Conversation(self.settings, server))
        weakref.finalize(self, self._handle.cancel)

    def hear(self, sound: Any, rate: int = 24_000) -> None:
        """The caller's next audio: a NumPy array or 16-bit mono bytes at `rate`, or a recording's file."""
        rate = checked_count(rate, "The sample rate", LOWEST_RATE, HIGHEST_RATE)
        if isinstance(sound, str | os.PathLike):
            sound, rate = read_recording(Path(sound), SAMPLE_RATE, MAX_SECONDS), SAMPLE_RATE
        if isinstance(sound, np.ndarray):
            sound = np.rint(from_array(sound, rate, rate) * 32767).astype("<i2").tobytes()
        if not isinstance(sound, bytes | bytearray | memoryview):
            raise RequestError(f"The sound must be an array, bytes or a file, not {type(sound).__name__}.")
        audio = bytes(sound)
        for start in range(0, len(audio), 2 * rate):
            self._handle.send(m.Hear(audio[start : start + 2 * rate], "pcm", rate))

    def type(self, text: str) -> None:
        """A turn in writing. It interrupts, and is answered, as a spoken one is."""
        turn = m.Add(m.Item("user", checked_text(text, "text", MAX_CHARACTERS)))
        self.send(m.Interrupt(playing=True), turn, m.Respond())

    def commit(self) -> None:
        """End the turn now, and answer it."""
        self.send(m.Commit(), m.Respond())

    def interrupt(self) -> None:
        self.send(m.Interrupt(playing=True))

    def give_results(self, results: dict[str, str]) -> None:
        """Of an answer's calls of tools, by their `call_id`. The answer then goes on."""
        texts = {call_id: checked_text(text, "result", MAX_CHARACTERS) for call_id, text in results.items()}
        self.send(*(m.Add(m.Item("tool", text, call_id=call_id)) for call_id, text in texts.items()), m.Respond())

    def update(self, **parameters: Any) -> None:
        """Change any of the call's parameters, from the next turn on."""
        self.settings = self._checked(given := replace(self._given, **parameters))
        self._given = given
        self.send(m.Configure(self.settings))

    def send(self, *commands: m.Command) -> None:
        for command in commands:
            self._handle.send(command)

    def close(self) -> None:
        self._handle.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._handle)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        self.close()

    def _checked(self, given: ConversationParameters) -> CallSettings:
        return checked_settings(self._service.workloads, given, torch.cuda.is_available(), self._server is not None)


def _call(parameters: Callable[P, ConversationParameters]) -> Callable[Concatenate[Any, P], LiveCall]:
    def call(self: ConversationModel, /, *args: P.args, **kwargs: P.kwargs) -> LiveCall:
        """Begin a call. Bad input raises `RequestError`, and a lack of slots `Overloaded`, here."""
        return LiveCall(self.service, self.server, parameters(*args, **kwargs))

    return call


class ConversationModel:
    """Whisper, a chat model and speech. Any number of calls may be held with them at once."""

    def __init__(self, service: Service, server: ChatServer | None) -> None:
        self.service, self.server = service, server

    call = _call(ConversationParameters)
