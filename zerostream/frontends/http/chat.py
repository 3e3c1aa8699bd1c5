"""`POST /v1/chat/completions`."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from starlette.responses import Response

from zerostream.frontends.http import streams
from zerostream.frontends.http.bodies import Body, Bounded, Content, Number, only, parse, text_of
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.models import served_id
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import EVENT_STREAM, event, json_response, new_id
from zerostream.workloads.text.reply import TextChunk
from zerostream.workloads.text.tools import join_calls

STOCK_MODELS = ("gpt-", "chatgpt-")
"""How OpenAI's names begin. Each means the model that is served."""
BODY_SCALE = 4
"""A chat may be this many times the size of other bodies, as it holds the whole history."""


class ChatMessage(Body):
    function_call: Annotated[Any, only()] = None
    audio: Annotated[Any, only()] = None
    role: Literal["user", "assistant", "system", "developer", "tool"] = "user"
    content: Content
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _calls_need_no_content(cls, given: Any) -> Any:
        silent = isinstance(given, dict) and given.get("tool_calls") and given.get("content") is None
        return {**given, "content": ""} if silent else given

    def plain(self) -> dict[str, Any]:
        role, content = "system" if self.role == "developer" else self.role, text_of(self.content)
        return {"role": role, "content": content, "tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}


class StreamOptions(Body):
    include_usage: bool = False


class ChatBody(Body):
    model: str | None = None
    functions: Annotated[Any, only([])] = None
    function_call: Annotated[Any, only("none", "auto")] = None
    n: Annotated[Any, only(1)] = None
    logit_bias: Annotated[Any, only({})] = None
    logprobs: Annotated[Any, only(False)] = None
    top_logprobs: Annotated[Any, only(0)] = None
    modalities: Annotated[Any, only(["text"])] = None
    reasoning_effort: Annotated[Any, only("none")] = None
    messages: Annotated[list[ChatMessage], Bounded, Field(min_length=1)] = Field([], validate_default=True)
    tools: list[Any] | None = None
    tool_choice: Any = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Number = None
    stop: Annotated[list[Any] | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None


async def create(call: Call) -> Response | None:
    sent = await call.read(BODY_SCALE * call.settings.max_bytes)
    body, workload = ChatBody.of(parse(await sent.body())), call.backend.workload("text")
    model, given = served_id(workload, body.model, STOCK_MODELS), body.own(workload.parameters)
    if body.max_completion_tokens is not None:
        given["max_tokens"] = body.max_completion_tokens
    given |= {"stop": body.stop, "tools": body.tools, "tool_choice": body.tool_choice}
    run = await streams.start(call, "text", {**given, "messages": [each.plain() for each in body.messages]})
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}
    if body.stream:
        await call.stream(_events(run, head, body.stream_options.include_usage), EVENT_STREAM, run.headers)
        return None
    text = "".join([chunk.text async for chunks in run.batches() for chunk in chunks])
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if calls := run.receipt.details.get("tool_calls"):
        message |= {"content": text if text.strip() else None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": _reason(run)}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(run)}
    return json_response({**whole, "receipt": run.receipt.to_json()}, headers=run.headers)


async def _events(run: ServedStream, head: dict[str, Any], counted: bool) -> AsyncIterator[bytes]:
    head, role, announced = {**head, "object": "chat.completion.chunk"}, {"role": "assistant"}, set[int]()
    async for chunks in run.batches():
        for delta in _deltas(chunks, announced):
            yield event({**head, "choices": [{"index": 0, "delta": {**role, **delta}, "finish_reason": None}]})
            role = {}
    last = {"index": 0, "delta": {**role, "content": ""}, "finish_reason": _reason(run)}
    yield event({**head, "choices": [last], "receipt": run.receipt.to_json()})
    if counted:
        yield event({**head, "choices": [], "usage": _usage(run)})
    yield b"data: [DONE]\n\n"


def _deltas(chunks: Sequence[TextChunk], announced: set[int]) -> Iterator[dict[str, Any]]:
    """Text, or a piece of one call: Pipecat and LiveKit read no more from a delta. A call's first piece names it."""
    text, calls = "".join(chunk.text for chunk in chunks), join_calls(p for each in chunks for p in each.tool_calls)
    if text or not calls:
        yield {"content": text}
    for piece in calls:
        said = {"function": {"arguments": piece.arguments}} if piece.index in announced else piece.to_json()
        announced.add(piece.index)
        yield {"tool_calls": [{"index": piece.index, **said}]}


def _reason(run: ServedStream) -> str:
    return {"max_tokens": "length", "tool_calls": "tool_calls"}.get(run.receipt.stop_reason, "stop")


def _usage(run: ServedStream) -> dict[str, Any]:
    details, made = run.receipt.details, run.receipt.steps
    return {
        "prompt_tokens": details["prompt_tokens"],
        "completion_tokens": made,
        "total_tokens": details["prompt_tokens"] + made,
        "prompt_tokens_details": {"cached_tokens": details["cached_tokens"]},
    }
