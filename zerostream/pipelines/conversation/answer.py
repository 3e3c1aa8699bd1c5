"""One answer: its words are spoken as they are written. It may begin before it is wanted, and be dropped unseen."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from zerostream.core.errors import ZerostreamError
from zerostream.core.events import Delivery
from zerostream.core.handle import Handle
from zerostream.core.parameters import END
from zerostream.core.pipeline import Scope
from zerostream.core.receipt import Receipt
from zerostream.core.state import Priority
from zerostream.media.encoders import SAMPLE_RATE
from zerostream.media.speakable import SpeakableText
from zerostream.pipelines.conversation.history import History
from zerostream.pipelines.conversation.listener import Turn
from zerostream.pipelines.conversation.messages import (
    AnswerDone,
    AnswerSound,
    AnswerStarted,
    AnswerText,
    Item,
    OutputDone,
    OutputStarted,
    TurnReceipt,
    new_id,
)
from zerostream.pipelines.conversation.settings import CallSettings
from zerostream.pipelines.conversation.thinking import ChatServer, LocalChat
from zerostream.pipelines.conversation.transcriber import TurnWords
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.text.reply import TextChunk
from zerostream.workloads.text.tools import ToolCall, join_calls

log = logging.getLogger(__name__)

PREBUFFER = 2
"""Frames. With three models taking turns, a lone first frame would often run out before the next chunk."""


class Answer:
    """`begin` starts the models, and `release` lets the events out, in either order."""

    def __init__(self, scope: Scope, history: History, settings: CallSettings, seed: int) -> None:
        self.scope, self.history, self.settings, self.seed = scope, history, settings, seed
        self.id, self.over, self._due = new_id("resp"), False, 0.0
        self.items: Sequence[Item] | None = None
        """What it answers, once it has begun."""
        self.turn: Turn | None = None
        self.words: TurnWords | None = None
        self._held: list[Any] = []
        self._deliver: Callable[[Any], None] = self._held.append
        self._message: Item | None = None
        self._outputs: list[Item] = []
        self._receipts: dict[str, Receipt] = {}
        self._times: dict[str, float] = {}
        self._ending: tuple[str, str | None] | None = None
        self._speech: Handle | None = None
        self._task: asyncio.Task[None] | None = None

    def begin(self, chat: LocalChat | ChatServer, items: Sequence[Item], words: TurnWords | None) -> None:
        """It has been due since work began on the `words` that it answers."""
        self.items, self._times["begun"] = items, time.perf_counter()
        self._due = words.begun if words else self._times["begun"]
        self._task = self.scope.spawn(self._make(chat, items))

    def release(self, deliver: Callable[[Any], None], about: Any = None) -> None:
        self._deliver, self._times["released"] = deliver, time.perf_counter()
        for event in (AnswerStarted(self.id, about), *self._held):
            deliver(event)
        self._held = []
        if self._ending:
            self._close()

    def stop(self, status: str, reason: str | None) -> None:
        """Nothing of it follows this call."""
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()
        if self._speech and not self._speech.done.is_set():
            self._speech.cancel()
        if self._ending is None:
            self._ending = status, reason
            self._finish_message("incomplete")
            if "released" in self._times:
                self._close()

    async def _make(self, chat: LocalChat | ChatServer, items: Sequence[Item]) -> None:
        calls, text, spoken, reason = list[ToolCall](), SpeakableText(), self.settings.speech is not None, None
        try:
            async with asyncio.TaskGroup() as group:
                async with aclosing(chat.answer(self.history, items, self.settings, self.seed, self._due)) as thoughts:
                    async for thought in thoughts:
                        if isinstance(thought, TextChunk):
                            self._times.setdefault("token", time.perf_counter())
                            calls += thought.tool_calls
                            self._write(text.add(thought.text) if spoken else thought.text, group)
                        else:
                            reason = thought.stop_reason
                            self._receipts |= {"text": thought} if isinstance(thought, Receipt) else {}
                self._write(text.finish(), group)
                if self._speech:
                    self._speech.send(END)
        except ExceptionGroup as failures:
            if not isinstance(error := failures.exceptions[0], ZerostreamError):
                log.error("An answer failed", exc_info=error)
            said = str(error) if isinstance(error, ZerostreamError) else "The answer failed. The server's log has more."
            return self.stop("failed", said)
        self._finish_message("completed")
        cut = reason == "max_tokens"
        for call in join_calls(calls)[: -1 if cut else None]:  # a client would run even half of one
            item = Item("call", call.arguments or "{}", call_id=call.id, name=call.name)
            self._deliver(OutputStarted(replace(item, text="", status="in_progress")))
            self._finish(item)
        self.stop(*(("incomplete", "max_output_tokens") if cut else ("completed", None)))

    def _write(self, text: str, group: asyncio.TaskGroup) -> None:
        if not text or (self._message is None and not text.strip()):
            return
        if self._message is None:
            self._message = Item("assistant", status="in_progress", seconds=0.0 if self.settings.speech else None)
            self._deliver(OutputStarted(self._message))
            if self.settings.speech:
                request = replace(self.settings.speech, seed=self.seed, prebuffer=PREBUFFER)
                self._speech = self.scope.start("speech", request, self.settings.options, Priority.PROMISED, self._due)
                group.create_task(self._listen(self._speech))
        if self._speech:
            self._speech.send(text)
        self._message = replace(self._message, text=self._message.text + text)
        self._deliver(AnswerText(text))

    async def _listen(self, speech: Handle) -> None:
        async for event in speech:
            if isinstance(event, Receipt):
                self._receipts["speech"] = event
            elif isinstance(event, Delivery) and isinstance(chunk := event.chunk, AudioChunk) and self._message:
                self._times.setdefault("sound", time.perf_counter())
                seconds = (self._message.seconds or 0) + len(chunk.samples) / SAMPLE_RATE
                self._message = replace(self._message, seconds=seconds)
                self._deliver(AnswerSound(chunk, event.steps, event.elapsed_ms))
                await self.scope.room()

    def _finish_message(self, status: str) -> None:
        message, self._message = self._message, None
        if message:
            self._finish(replace(message, status=status))

    def _finish(self, item: Item) -> None:
        self._outputs.append(item)
        self._deliver(OutputDone(item))

    def _close(self) -> None:
        assert self._ending is not None
        self.over = True
        self._deliver(AnswerDone(self.id, *self._ending, tuple(self._outputs), self._receipt()))

    def _receipt(self) -> TurnReceipt:
        def ms(start: float | None, end: float | None) -> float | None:
            return None if start is None or end is None else round(1e3 * (end - start), 1)

        at, turn, words = self._times, self.turn, self.words
        zero = turn.silent_at if turn and words else at["released"]
        first = at.get("sound" if self.settings.speech else "token")
        heard = {"transcription": words.receipt} if words and words.receipt else {}
        return TurnReceipt(
            detection=turn.ended_by if turn else "manual",
            detection_ms=ms(zero, turn.ended_at if turn and words else zero) or 0,
            work_ms=ms(zero, words.begun if words else at.get("begun")) or 0,
            answered_ms=ms(zero, first and max(first, at["released"])),
            transcription_ms=ms(words.begun, words.ended) if words else None,
            first_token_ms=ms(at.get("begun"), at.get("token")),
            first_sound_ms=ms(at.get("token"), at.get("sound")),
            seed=self.seed,
            forgotten_items=self.history.forgotten,
            receipts={**heard, **self._receipts},
        )
