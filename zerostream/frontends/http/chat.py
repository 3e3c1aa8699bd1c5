"""`POST /v1/chat/completions`."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response

from zerostream.frontends.http.call import Call, Run
from zerostream.frontends.http.errors import HttpError, invalid
from zerostream.frontends.http.fields import Fields
from zerostream.frontends.http.models import model_id
from zerostream.frontends.http.wire import EVENT_STREAM, event, json_response, new_id

STOCK_MODELS = ("gpt-", "chatgpt-")
"""How OpenAI's names begin. Each means the model that is served."""
NO_TOOLS: dict[str, tuple[Any, ...]] = {"tools": ([],), "tool_choice": ("none", "auto")}
NEUTRAL = {
    **NO_TOOLS,
    "functions": ([],),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
}


async def create(call: Call) -> Response | None:
    fields = await call.fields()
    model = model_id(call.api.workload("text"))
    if (asked := fields.take("model", str, model)).lower() != model.lower() and not asked.startswith(STOCK_MODELS):
        raise HttpError(404, "model_not_found", f"Unknown model {asked[:40]!r}: this server has {model}.", "model")
    fields.refuse(NEUTRAL)
    if not (messages := [_message(message) for message in fields.each("messages")]):
        raise invalid("messages", "messages must hold at least one message.")
    streamed, counted = fields.take("stream", bool), fields.inner("stream_options").take("include_usage", bool)
    if "max_completion_tokens" in fields.left:
        fields.left["max_tokens"] = fields.take("max_completion_tokens", float)
    stop = [fields.take("stop", str)] if isinstance(fields.left.get("stop"), str) else fields.take("stop", list)
    own = call.own("text", fields)
    fields.finish()

    run = await call.start("text", {**own, "messages": messages, "stop": stop})
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}
    if streamed:
        await call.stream(_events(run, head, counted), EVENT_STREAM, run.headers)
        return None
    message = {
        "role": "assistant",
        "content": "".join([chunk.text async for chunks in run.batches() for chunk in chunks]),
    }
    choice = {"index": 0, "message": message, "finish_reason": _reason(run)}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(run)}
    return json_response({**whole, "receipt": run.receipt.to_json()}, headers=run.headers)


def text_of(message: Fields) -> str:
    """A message's content is a string, or a list of parts."""
    if not isinstance(message.left.get("content"), list):
        return message.require("content", str)
    parts = message.each("content")
    for part in parts:
        part.refuse({"type": ("text", "input_text", "output_text")})
    return "\n".join(part.require("text", str) for part in parts)


def _message(message: Fields) -> dict[str, str]:
    message.refuse({"tool_calls": ([],), "function_call": (), "audio": ()})
    role = message.choose("role", "user", "assistant", "system", "developer")
    return {"role": "system" if role == "developer" else role, "content": text_of(message)}


async def _events(run: Run, head: dict[str, Any], counted: bool) -> AsyncIterator[bytes]:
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


def _reason(run: Run) -> str:
    return "length" if run.receipt.stop_reason == "max_tokens" else "stop"


def _usage(run: Run) -> dict[str, int]:
    read, made = run.receipt.details["prompt_tokens"], run.receipt.steps
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
