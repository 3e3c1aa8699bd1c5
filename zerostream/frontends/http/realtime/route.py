"""The socket: which of its three kinds of session a client means, and its events as a call's commands."""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from zerostream.core.handle import Handle
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError, draining, invalid, overloaded, unsupported
from zerostream.frontends.http.realtime.events import AppendEvent, ClientEvent, Identified, ResponseRequest
from zerostream.frontends.http.realtime.reading import DELIVERY, ReadingAloud
from zerostream.frontends.http.realtime.session import FORMATS, RealtimeSession
from zerostream.frontends.http.realtime.socket import EventSocket
from zerostream.frontends.http.realtime.telling import Teller
from zerostream.frontends.http.wire import new_id
from zerostream.pipelines.conversation import messages as m
from zerostream.pipelines.conversation.history import MAX_CHARACTERS, MAX_ITEMS
from zerostream.pipelines.conversation.pipeline import MAX_SECONDS, ZERO_GPU_SECONDS, Conversation
from zerostream.pipelines.conversation.settings import (
    CallSettings,
    ConversationParameters,
    checked_settings,
    needed_models,
)
from zerostream.serving.remote import RemoteService
from zerostream.serving.service import BaseService

FASTEST, AHEAD_SECONDS = 10, 120
"""Audio is taken at up to so many times real time, after a burst of this length. The rest waits in the socket."""
GREETING_SECONDS = 0.5
"""A voice client may ask for a greeting just before its microphone is heard, which would tell it from a reader."""


class Realtime(EventSocket):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.backend, self.id, self.intent = call.backend, new_id("sess_"), self.query.get("intent")
        self.reading, self.teller = ReadingAloud(self), Teller(self)
        self.session = call.backend.key.session_of(call.scope) or RealtimeSession()
        if self.intent == "transcription":
            self.session = self.session.changed({"type": "transcription"}, "session", self.backend)
        self.seconds = self._seconds()
        self.conversation: Handle | None = None
        """The call's, once the session has turned out to be one."""
        self.checked: CallSettings | None = None
        self.unread: list[m.Item] = []
        """Until then, the user's messages since the last response that had no input of its own."""
        self._calling, self._audio_at, self._ends_at = asyncio.Event(), 0.0, 0.0
        self._waited = False
        for name in self._needed if self._is_call else ["speech"]:
            self.backend.workload(name)
        if not self._transcribes:
            self.backend.voices.parameters(None, self.model)

    async def greet(self) -> None:
        await self._tell_session("created")

    async def handle(self, content: Any) -> None:
        self.event_id = tag = Identified.of(content).event_id
        if self.closing:
            return
        if content.get("type") == "input_audio_buffer.append":
            await self._hear(AppendEvent.of(content).audio)
        else:
            await self._take(ClientEvent.of(content), tag)
        self.event_id = None

    async def _take(self, event: ClientEvent, tag: str | None) -> None:
        match event.type:
            case "session.update":
                await self._update(event.session)
            case "conversation.item.create":
                await self._add(event)
            case "response.create":
                await self._respond(event.response)
            case "response.cancel":
                await self._cancel(event.response_id)
            case "input_audio_buffer.commit":
                await self._command(m.Commit(tag=tag))
            case "input_audio_buffer.clear":
                await self._command(m.Clear(tag=tag))
            case "conversation.item.truncate":
                await self._command(m.Truncate(event.item_id, event.audio_end_ms / 1e3, tag=tag))
            case "conversation.item.retrieve":
                await self._command(m.Retrieve(event.item_id, tag=tag))
            case "conversation.item.delete":
                await self._command(m.Delete(event.item_id, tag=tag))
            case kind:
                raise HttpError(400, "unsupported_event", f"This server does not support {kind[:60]!r}.", "type")

    @property
    def _transcribes(self) -> bool:
        return self.session.settings.type == "transcription"

    @property
    def _is_call(self) -> bool:
        return bool(self.conversation) or self._transcribes or self.intent == "conversation"

    @property
    def _needed(self) -> tuple[str, ...]:
        return needed_models(self._transcribes, self.call.settings.chat_server is not None)

    @property
    def _missing(self) -> str | None:
        return next((name for name in self._needed if name not in self.backend.service.workloads), None)

    def _seconds(self) -> float:
        most = ZERO_GPU_SECONDS if isinstance(self.backend.service, RemoteService) else MAX_SECONDS
        if not ((asked := self.query.get("seconds", str(most))).isdecimal() and len(asked) < 10 and int(asked)):
            raise invalid("seconds", "seconds must be a whole number above 0.")
        return min(int(asked), most)

    async def _tell_session(self, news: str) -> None:
        left = self._ends_at - time.time()
        limit = {"expires_at": int(self._ends_at), "seconds_left": round(left, 1)} if self._ends_at else {}
        session = {"id": self.id, "model": self.model, **self.session.to_json(self.checked), **limit}
        await self.emit(f"session.{news}", session=session)

    def _changed(self, update: dict[str, Any], where: str) -> RealtimeSession:
        session = self.session.changed(update, where, self.backend)
        if self.conversation and session.settings.type != self.session.settings.type:
            raise invalid(f"{where}.type", "A session's type cannot change once it has been sent audio.")
        if session.settings.type == "realtime":
            self.backend.voices.parameters(session.voice, self.model)
        if (field := session.only_for_conversation) and self._missing:
            raise unsupported(f"{where}.{field}")
        return session

    async def _check(self, session: RealtimeSession) -> CallSettings:
        backend, remote = self.backend, self.call.settings.chat_server is not None
        given = session.parameters(backend, self.model)
        return await self.call.unless_left(backend.checkers.run(_checked, given, backend.shared, remote))

    async def _update(self, update: dict[str, Any]) -> None:
        session = self._changed(update, "session")
        wanted = session.settings.type == "transcription" or session.expects_speech or session.only_for_conversation
        possible = session.settings.type == "transcription" or not self._missing
        self.checked = await self._check(session) if self._is_call or (wanted and possible) else None
        self.session, self.teller.format = session, session.settings.audio.output.format.type
        if self.checked and self.conversation:
            self.conversation.send(m.Configure(self.checked))
        elif self._is_call:
            await self._call()
        await self._tell_session("updated")

    async def _command(self, command: m.Command) -> None:
        (self.conversation or await self._call()).send(command)

    async def _call(self) -> Handle:
        """Begin the call. One that has no place ends the socket, so that it is refused at its start or never."""
        if missing := self._missing:
            refusal = f"This server has no {missing} model, so it can only read text aloud."
            raise HttpError(400, "unsupported_event", refusal, "type")
        self.checked, settings = self.checked or await self._check(self.session), self.call.settings
        self.closing = True
        if self.backend.draining:
            raise draining()
        if len(self.backend.conversations) >= settings.max_calls:
            raise overloaded(f"The server has its limit of {settings.max_calls:,} calls. Try again shortly.")
        self.conversation = handle = self.backend.service.start(
            Conversation(self.checked, settings.chat_server, self.seconds)
        )
        self.closing, self.call.handles[handle] = False, "conversation"
        self.backend.conversations.add(handle)
        self.teller.format = self.session.settings.audio.output.format.type
        self.spawn(self._pass_on(handle)).add_done_callback(lambda _: self.backend.conversations.discard(handle))
        for item in self.unread:
            self.teller.told.add(item.id)
            handle.send(m.Add(item))
        self.unread = []
        self._calling.set()
        return handle

    async def _pass_on(self, handle: Handle) -> None:
        try:
            with self.teller:
                async for event in handle:
                    if isinstance(event, m.CallStarted):
                        self._ends_at = time.time() + event.seconds
                        if self.intent == "conversation":
                            await self._tell_session("updated")
                    await self.teller.tell(event)
            raise draining()
        except ConnectionResetError:
            raise
        except Exception as error:
            await self.refuse(self.call.failed(error))
        finally:
            self.closing = True
            handle.cancel()

    async def _hear(self, encoded: str) -> None:
        try:
            audio = base64.b64decode(encoded, validate=True)
        except ValueError:
            raise invalid("audio", "audio must be base64.") from None
        format, rate = FORMATS[self.session.settings.audio.input.format.type]
        await self._command(m.Hear(audio, format, rate))
        now, seconds = time.monotonic(), len(audio) / rate / (2 if format == "pcm" else 1)
        self._audio_at = max(self._audio_at, now - AHEAD_SECONDS / FASTEST) + max(seconds, 0.01) / FASTEST
        if self._audio_at > now:
            await asyncio.sleep(self._audio_at - now)

    async def _add(self, event: ClientEvent) -> None:
        if event.item is None:
            raise HttpError(400, "missing_parameter", "item is required.", "item")
        item = event.item.item()
        if item.role != "user" and self._missing:
            raise unsupported("item.role" if event.item.type == "message" else "item.type")
        if self._is_call or item.role != "user":
            return await self._command(m.Add(item, event.previous_item_id, tag=event.event_id))
        if len(self.unread) >= MAX_ITEMS or sum(len(each.text) for each in (*self.unread, item)) > MAX_CHARACTERS:
            raise invalid("item", "Too much text is waiting to be read: create a response.")
        previous = self.unread[-1].id if self.unread else None
        self.unread.append(item)
        await self.teller.acknowledge(item, previous)

    async def _respond(self, asked: ResponseRequest) -> None:
        session, tag = self._changed(asked.model_extra or {}, "response"), self.event_id
        if not self._missing:
            in_band = asked.input is None and (session.expects_speech or not self.unread)
            if self._is_call or session.only_for_conversation or in_band:
                return await self._answer(asked, session, tag)
            persona = session.settings.instructions and DELIVERY not in session.settings.instructions
            if asked.input is None and persona and not self._waited:
                self._waited = True
                self.spawn(self._greet_or_read(asked, session, tag))
                return None
        await self._read(asked, session)

    async def _greet_or_read(self, asked: ResponseRequest, session: RealtimeSession, tag: str | None) -> None:
        waiting = len(self.unread)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._calling.wait(), GREETING_SECONDS)
        try:
            await (self._answer(asked, session, tag) if self.conversation else self._read(asked, session, waiting))
        except ConnectionResetError:
            raise
        except Exception as error:
            await self.refuse(self.call.failed(error), tag)

    async def _read(self, asked: ResponseRequest, session: RealtimeSession, count: int = MAX_ITEMS) -> None:
        items = [each.item() for each in asked.input or ()]
        for index in (index for index, item in enumerate(items) if item.role != "user"):
            raise unsupported(f"response.input[{index}].role")
        if asked.input is None:
            items, self.unread = self.unread[:count], self.unread[count:]
        await self.reading.create("\n".join(item.text for item in items), session, asked.metadata)

    async def _answer(self, asked: ResponseRequest, session: RealtimeSession, tag: str | None) -> None:
        same = session.parameters(self.backend, self.model) == self.session.parameters(self.backend, self.model)
        items = None if asked.input is None else tuple(each.item() for each in asked.input)
        about = asked.metadata, session.settings.audio.output.format.type
        settings = None if same else await self._check(session)
        await self._command(m.Respond(settings, about, items, asked.conversation != "none", tag=tag))

    async def _cancel(self, name: str | None) -> None:
        if not self.reading.cancel(name):
            if not self.conversation:
                raise HttpError(400, "response_cancel_not_active", "Cancellation failed: no such response is active.")
            self.conversation.send(m.Interrupt(name, tag=self.event_id))


def _checked(service: BaseService, given: Mapping[str, Any], shared: bool, remote_chat: bool) -> CallSettings:
    return checked_settings(service.workloads, ConversationParameters(**given), shared, remote_chat)


async def serve(call: Call) -> None:
    await Realtime(call).serve()
