"""Clients' events, and the items of a conversation as the protocol writes them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from zerostream.core.requests import check_size, checked_text
from zerostream.frontends.http.bodies import Body, Bounded, only, string_as
from zerostream.frontends.http.errors import HttpError
from zerostream.pipelines.conversation.history import MAX_CHARACTERS
from zerostream.pipelines.conversation.messages import Item, new_id

Name = Annotated[str, Field(max_length=200)]


class ItemPart(Body):
    """Audio counts for its transcript, as when a client gives back an earlier call's history."""

    type: Annotated[Any, only("text", "input_text", "output_text", "input_audio", "output_audio")] = None
    audio: Annotated[Any, only("")] = None
    text: str = ""
    transcript: str = ""


class WireItem(Body):
    type: Literal["message", "function_call", "function_call_output"] = "message"
    role: Literal["user", "assistant", "system"] = "user"
    id: Name | None = None
    content: Annotated[list[ItemPart], Bounded, string_as(lambda text: [{"text": text}], list)] = []
    call_id: Name = ""
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")] = "function"
    arguments: str = ""
    output: str = ""

    def item(self) -> Item:
        said = "\n".join(part.text or part.transcript for part in self.content)
        role, text = {"function_call": ("call", self.arguments), "function_call_output": ("tool", self.output)}.get(
            self.type, (self.role, said)
        )
        if role == "tool" and not self.call_id:
            raise HttpError(400, "missing_parameter", "item.call_id is required.", "item.call_id")
        (checked_text if text.strip() else check_size)(text, "text", MAX_CHARACTERS)  # it would fail every later turn
        return Item(role, text, self.id or new_id(), self.call_id or new_id("call"), self.name)


class ResponseRequest(Body):
    """Its other fields are a session's."""

    metadata: dict[str, Any] | None = None
    conversation: str = "auto"
    input: Annotated[list[WireItem], Bounded] | None = None


class Identified(Body):
    event_id: str | None = None


class AppendEvent(Identified):
    """Nearly every event is one, so it is read by itself."""

    audio: str


class ClientEvent(Identified):
    type: str
    session: dict[str, Any] = {}
    item: WireItem | None = None
    previous_item_id: str | None = None
    item_id: str = ""
    audio_end_ms: Annotated[int, Field(ge=0, lt=2**53)] = 0
    response: ResponseRequest = ResponseRequest()
    response_id: str | None = None


def item_json(item: Item) -> dict[str, Any]:
    about = {"id": item.id, "object": "realtime.item", "status": item.status}
    if item.role == "call":
        return {**about, "type": "function_call", "call_id": item.call_id, "name": item.name, "arguments": item.text}
    if item.role == "tool":
        return {**about, "type": "function_call_output", "call_id": item.call_id, "output": item.text}
    side = "output" if item.role == "assistant" else "input"
    kind, name = ("text", "text") if item.seconds is None else ("audio", "transcript")
    content = [] if item.status == "in_progress" else [{"type": f"{side}_{kind}", name: item.text}]
    return {**about, "type": "message", "role": item.role, "content": content}
