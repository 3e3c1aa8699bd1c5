"""The state of one call: its history, the answer in hand, and what each turn and each command does to them."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from zerostream.core.pipeline import Scope
from zerostream.core.requests import MAX_SEED, checked_seed
from zerostream.pipelines.conversation import messages as m
from zerostream.pipelines.conversation.answer import Answer
from zerostream.pipelines.conversation.history import History, as_messages
from zerostream.pipelines.conversation.listener import Listener, Turn
from zerostream.pipelines.conversation.settings import CallSettings
from zerostream.pipelines.conversation.thinking import ChatServer, LocalChat
from zerostream.pipelines.conversation.transcriber import TurnWords
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

MAX_UNTRANSCRIBED = 4
"""Turns. With more, the audio waits."""


class Dialogue:
    def __init__(self, scope: Scope, settings: CallSettings, server: ChatServer | None) -> None:
        self.scope, self.settings, self.chat = scope, settings, server or LocalChat(scope)
        self.history, self.listener = History(), Listener(scope, self)
        self.answer: Answer | None = None
        """The one that the caller is being sent."""
        self._draft: Answer | None = None
        """The one that was begun at a pause."""
        self._drafting: asyncio.Task[None] | None = None
        self._transcribing: list[asyncio.Task[None]] = []
        self._unanswered: tuple[Turn, TurnWords] | None = None
        self._answers, self._kept, self._owed = 0, True, False
        self._said, self._sounded = "", (0.0, 0)
        """The latest answer's item, and when its sound began: by the clock, and by the caller's audio."""

    async def take(self, command: m.Command) -> None:
        def refuse(code: str, message: str) -> None:
            self.scope.put(m.Problem(code, message, command.tag))

        match command:
            case m.Hear():
                await self.listener.hear(command)
            case m.Configure(settings):
                self.settings = settings
                self.scope.put(m.Acknowledged(command))
            case m.Commit():
                if not await self.listener.commit():
                    refuse("input_audio_buffer_commit_empty", "There is under 100 ms of audio to commit.")
            case m.Clear():
                self.listener.clear()
                self.scope.put(m.Acknowledged(command))
            case m.Add(item) if self.history.find(item.id):
                refuse("item_create_duplicate_item_id", "There is already an item with that id.")
            case m.Add(item, after):
                self.scope.put(m.ItemAdded(item, self.history.add(item, after)))
            case m.Delete(item_id):  # one that has been forgotten is no error
                self.history.items = [item for item in self.history.items if item.id != item_id]
                self.scope.put(m.Acknowledged(command))
            case m.Retrieve(item_id) if found := self.history.find(item_id):
                self.scope.put(m.Acknowledged(command, found))
            case m.Retrieve():
                refuse("item_retrieve_invalid_item_id", "There is no such item.")
            case m.Truncate(item_id, seconds):
                self.scope.put(m.Acknowledged(command, self._truncate(item_id, seconds)))
            case m.Respond() if self.settings.given.transcribes_only:
                refuse("unsupported_event", "A transcription session makes no responses.")
            case m.Respond() if self.answer:
                refuse("conversation_already_has_active_response", "A response is already in progress.")
            case m.Respond():
                self._respond(command)
            case m.Interrupt(answer_id, playing) if playing or (self.answer and answer_id in (None, self.answer.id)):
                self._interrupt("client_cancelled")
            case m.Interrupt():
                refuse("response_cancel_not_active", "Cancellation failed: no such response is active.")

    def close(self) -> None:
        self.went_on()
        self._owed = False
        if self.answer:
            self.answer.stop("cancelled", "client_cancelled")

    # What the listener asks and tells.

    @property
    def playing(self) -> bool:
        said = self.history.find(self._said)
        return bool(said and (said.status == "in_progress" or self._played() < (said.seconds or 0)))

    def speech_started(self) -> None:
        if self.settings.given.interrupts:
            self._owed = False
            self._interrupt("turn_detected")

    def paused(self, turn: Turn) -> None:
        self.went_on()
        if self._responds and not self.answer:
            self._drafting = self.scope.spawn(self._begin_draft(turn))

    def went_on(self) -> None:
        if self._drafting:
            self._drafting.cancel()
        if self._draft:
            self._draft.stop("cancelled", None)
        self._draft = self._drafting = None

    async def turn_ended(self, turn: Turn) -> None:
        item = m.Item("user", id=turn.id, seconds=turn.seconds)
        self.scope.put(m.ItemAdded(item, self.history.add(item), committed=True))
        earlier = self._transcribing = [task for task in self._transcribing if not task.done()]
        self._transcribing = [*earlier, self.scope.spawn(self._transcribed(turn, earlier))]
        if len(earlier) >= MAX_UNTRANSCRIBED:
            await asyncio.wait(earlier[:1])

    # Answers.

    @property
    def _responds(self) -> bool:
        given = self.settings.given
        return given.responds and not given.transcribes_only and given.turn_detection != "manual"

    async def _begin_draft(self, turn: Turn) -> None:
        if turn.words and (words := await asyncio.shield(turn.words)).text:
            items = [item for item in self.history.items if item.id != turn.id]
            self._draft = self._new_answer(self.settings)
            self._draft.begin(self.chat, [*items, m.Item("user", words.text, turn.id)], words)

    async def _transcribed(self, turn: Turn, earlier: list[asyncio.Task[None]]) -> None:
        words = await turn.words if turn.words else TurnWords()
        if earlier:
            await asyncio.wait(earlier)
        self.history.update(turn.id, text=words.text)
        self.listener.show(turn, words.text.split())
        self.scope.put(m.Transcribed(turn.id, words.text, turn.seconds, words.error))
        self._unanswered = (turn, words) if turn.words else None
        if self._responds and turn.ended_by != "manual" and self._transcribing[-1] is asyncio.current_task():
            self._owed = True
            if self.answer and words.text and self.settings.given.interrupts:
                self._interrupt("turn_detected")
            self._answer_if_owed()

    def _answer_if_owed(self) -> None:
        """Not while the caller is speaking again, nor for a noise that followed an answer."""
        turn = self.listener.turn
        if self._owed and not self.answer and not (turn and turn.announced):
            self._owed = False
            waiting = (item.role for item in reversed(self.history.items) if item.text and item.role != "system")
            if next(waiting, None) in ("user", "tool") or (self._unanswered and self._unanswered[1].text):
                self._respond(m.Respond())

    def _respond(self, command: m.Respond) -> None:
        settings, draft, self._owed = command.settings or self.settings, self._draft, False
        now = as_messages(settings.system, self.history.items if command.items is None else command.items)
        if draft and draft.settings is settings and as_messages(settings.system, draft.items or ()) == now:
            self._draft = None
        else:
            draft = None
        self.went_on()
        answer = self.answer = draft or self._new_answer(settings)
        self._answers, self._kept = self._answers + 1, command.kept
        if draft:
            self._credit(answer)
        else:
            self.scope.spawn(self._begin(answer, command.items))
        answer.release(self._deliver, command.about)

    async def _begin(self, answer: Answer, items: tuple[m.Item, ...] | None) -> None:
        if self._transcribing:
            await asyncio.wait(self._transcribing)
        if not answer.over:
            self._credit(answer)
            answer.begin(self.chat, list(self.history.items) if items is None else items, answer.words)

    def _credit(self, answer: Answer) -> None:
        (answer.turn, answer.words), self._unanswered = self._unanswered or (None, None), None

    def _new_answer(self, settings: CallSettings) -> Answer:
        given = settings.given.seed
        seed = checked_seed(None) if given is None else (int(given) + self._answers) % MAX_SEED
        return Answer(self.scope, self.history, settings, seed)

    def _deliver(self, event: Any) -> None:
        match event:
            case m.OutputStarted(item) if self._kept:
                event = m.OutputStarted(item, self.history.add(item))
                if item.seconds is not None:
                    self._said, self._sounded = item.id, (0.0, 0)
            case m.AnswerSound() if self._kept and not self._sounded[0]:
                self._sounded = time.perf_counter(), self.listener.received
            case m.OutputDone(item):
                self.history.update(item.id, text=item.text, status=item.status, seconds=item.seconds)
            case m.AnswerDone():
                self.answer = None
                asyncio.get_running_loop().call_soon(self._answer_if_owed)
        self.scope.put(event)

    def _interrupt(self, reason: str) -> None:
        """A client that knows better how much it has played says so with `Truncate`."""
        playing = self.playing
        if self.answer:
            self.answer.stop("cancelled", reason)
        if playing:
            self._truncate(self._said, self._played())

    def _truncate(self, item_id: str, seconds: float) -> m.Item | None:
        if self.answer and (item := self.history.find(item_id)) and item.status == "in_progress":
            self.answer.stop("cancelled", "client_cancelled")
        if not (item := self.history.find(item_id)) or item.role != "assistant" or item.seconds is None:
            return item
        self._said = "" if self._said == item_id else self._said
        return self.history.truncate(item, seconds, self.settings.given.speed)

    def _played(self) -> float:
        began, position = self._sounded
        return max(time.perf_counter() - began, (self.listener.received - position) / SAMPLE_RATE) if began else 0
