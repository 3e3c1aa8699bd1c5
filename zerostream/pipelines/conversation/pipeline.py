"""A call, as a job: its limits, and the loop over what its caller sends."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from zerostream.core.errors import RequestError
from zerostream.core.pipeline import Pipeline, Scope
from zerostream.core.workload import Workload
from zerostream.pipelines.conversation.dialogue import Dialogue
from zerostream.pipelines.conversation.messages import CallEnded, CallStarted, Command, Configure
from zerostream.pipelines.conversation.settings import CallSettings, needed_models
from zerostream.pipelines.conversation.thinking import ChatServer

MAX_SECONDS = 7200
ZERO_GPU_SECONDS, SET_UP_SECONDS = 60, 12
"""The platform asks for half as much again, and a visitor who is not signed in has 120 a day."""
UNREAD_SECONDS = 120
"""An answer that is far ahead of its reader waits. After this long, the call ends."""
TICK_SECONDS = 0.25


@dataclass(frozen=True)
class Conversation(Pipeline):
    """Takes the commands of `messages`, and emits its events, until it is cancelled or has lasted `seconds`."""

    request: CallSettings
    server: ChatServer | None = None
    seconds: float = MAX_SECONDS
    workload: str = "transcription"
    busy: ClassVar[bool] = True

    @property
    def reserves(self) -> tuple[str, ...]:
        return needed_models(self.request.given.transcribes_only, self.server is not None)

    def gpu_seconds(self, workload: Workload) -> float:
        return self.seconds + SET_UP_SECONDS

    def message(self, message: Any) -> Command:
        if not isinstance(message, Command):
            raise RequestError(f"A call takes commands, not {type(message).__name__}.")
        return message

    async def serve(self, scope: Scope) -> None:
        dialogue, turn, ending = Dialogue(scope, self.request, self.server), asyncio.Lock(), None

        async def obey() -> None:
            async for command in scope.messages():
                if isinstance(command, Configure) and command.settings.options != dialogue.settings.options:
                    self._warm(scope, command.settings)
                async with turn:
                    await dialogue.take(command)

        async def watch() -> None:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                if not scope.has_messages:
                    async with turn:
                        await dialogue.listener.notice_silence()

        if not self.request.shared or self.request.options is not None:
            self._warm(scope, self.request)
        scope.put(CallStarted(self.seconds))
        obeying, _ = scope.spawn(obey()), scope.spawn(watch())
        begun = read_at = time.perf_counter()
        while not scope.cancelled and ending is None:
            await asyncio.wait([obeying], timeout=TICK_SECONDS)
            now = time.perf_counter()
            if now - (read_at := read_at if scope.stalled else now) > UNREAD_SECONDS:
                ending = CallEnded("output_unread", "The call was ended, as its answers were not being read.")
            elif now - begun > self.seconds:
                ending = CallEnded("session_expired", f"The call has reached its limit of {self.seconds:,g} seconds.")
        dialogue.close()
        if ending:
            scope.put(ending)

    def _warm(self, scope: Scope, settings: CallSettings) -> None:
        """Pay for the uploads and the graphs while the caller is still speaking."""
        for name in self.reserves if torch.cuda.is_available() else ():
            workload = scope.workloads[name]
            example = (
                workload.serving(settings.speech) if name == "speech" and settings.speech else workload
            ).example()
            scope.start(name, replace(example, shared=settings.shared, path=settings.given.path), settings.options)
