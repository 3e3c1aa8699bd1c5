"""`POST /v1/chat/completions`."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from zerostream.frontends.http import streams
from zerostream.frontends.http.bodies import Body, Bounded, Content, Number, only, text_of
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.models import served_id
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import EVENT_STREAM, event, json_response, new_id

STOCK_MODELS = ("gpt-", "chatgpt-")
"""How OpenAI's names begin. Each means the model that is served."""


class ChatMessage(Body):
    tool_calls: Annotated[Any, only([])] = None
    function_call: Annotated[Any, only()] = None
    audio: Annotated[Any, only()] = None
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: Content


class StreamOptions(Body):
    include_usage: bool = False


class ChatBody(Body):
    model: str | None = None
    tools: Annotated[Any, only([])] = None
    tool_choice: Annotated[Any, only("none", "auto")] = None
    functions: Annotated[Any, only([])] = None
    function_call: Annotated[Any, only("none", "auto")] = None
    parallel_tool_calls: Annotated[Any, only(True, False)] = None
    n: Annotated[Any, only(1)] = None
    frequency_penalty: Annotated[Any, only(0)] = None
    presence_penalty: Annotated[Any, only(0)] = None
    logit_bias: Annotated[Any, only({})] = None
    logprobs: Annotated[Any, only(False)] = None
    top_logprobs: Annotated[Any, only(0)] = None
    response_format: Annotated[Any, only({"type": "text"})] = None
    modalities: Annotated[Any, only(["text"])] = None
    reasoning_effort: Annotated[Any, only("none")] = None
    messages: Annotated[list[ChatMessage], Bounded, Field(min_length=1)] = Field([], validate_default=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Number = None
    stop: Annotated[list[Any] | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None


async def create(call: Call) -> Response | None:
    body, workload = ChatBody.of(await call.json()), call.backend.workload("text")
    model, given = served_id(workload, body.model, STOCK_MODELS), body.own(workload.parameters)
    if body.max_completion_tokens is not None:
        given["max_tokens"] = body.max_completion_tokens
    messages = [
        {"role": "system" if each.role == "developer" else each.role, "content": text_of(each.content)}
        for each in body.messages
    ]
    run = await streams.start(call, "text", {**given, "messages": messages, "stop": body.stop})
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}
    if body.stream:
        await call.stream(_events(run, head, body.stream_options.include_usage), EVENT_STREAM, run.headers)
        return None
    message = {
        "role": "assistant",
        "content": "".join([chunk.text async for chunks in run.batches() for chunk in chunks]),
    }
    choice = {"index": 0, "message": message, "finish_reason": _reason(run)}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(run)}
    return json_response({**whole, "receipt": run.receipt.to_json()}, headers=run.headers)


async def _events(run: ServedStream, head: dict[str, Any], counted: bool) -> AsyncIterator[bytes]:
    head, role = {**head, "object": "chat.completion.chunk"}, {"role": "assistant"}
    async for chunks in run.batches():
        delta = {**role, "content": "".join(chunk.text for chunk in chunks)}
        yield event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        role = {}
    last = {"index": 0, "delta": {**role, "content": ""}, "finish_reason": _reason(run)}
    yield event({**head, "choices": [last], "receipt": run.receipt.to_json()})
    if counted:
        yield event({**head, "choices": [], "usage": _usage(run)})
    yield b"data: [DONE]\n\n"


def _reason(run: ServedStream) -> str:
    return "length" if run.receipt.stop_reason == "max_tokens" else "stop"


def _usage(run: ServedStream) -> dict[str, int]:
    read, made = run.receipt.details["prompt_tokens"], run.receipt.steps
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
