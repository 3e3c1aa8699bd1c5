"""Fitting a conversation that has tools to what a chat template accepts."""

from __future__ import annotations

import json
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from zerostream.workloads.text.calls import DESCRIBED, LLAMA, MISTRAL, MISTRAL_SMALL, CallFormat
from zerostream.workloads.text.tools import Tool

Message = dict[str, Any]
"""As `checked_conversation` gives it. An earlier call's arguments are an object, as templates want them."""

# Without the examples, SmolLM2 calls a tool whatever it is asked.
INSTRUCTIONS = """You can call these tools:
{tools}

If the user asks for what a tool does, reply with only:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
Otherwise answer in plain words, as in these examples.
User: Hello!
Assistant: Hello! How can I help?
User: Who wrote Hamlet?
Assistant: William Shakespeare."""
RESULT = "The tool's result: {result}\nNow answer me in plain words."
"""SmolLM2 would echo a tag, or call the tool again."""


def fitted(messages: Sequence[Message], format: CallFormat) -> list[Message]:
    """For a template that has tools of its own."""
    if format in (MISTRAL, MISTRAL_SMALL):
        return _merged([_with_short_ids(message) for message in messages])
    return _one_call_a_turn(messages) if format == LLAMA else list(messages)


def described(messages: Sequence[Message], tools: Sequence[Tool], system: bool = True) -> list[Message]:
    """With the tools, the calls and their results as plain turns. Without `system`, the user says that part too."""
    plain = []
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := [
            (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
        ]:
            content += DESCRIBED.write(calls)
        if role == "tool":
            role, content = "user", RESULT.format(result=content)
        plain.append({"role": role, "content": content})
    if tools:
        instructions = {"role": "system", "content": INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))}
        plain.insert(plain[0]["role"] == "system", instructions)
    return _merged([{**each, "role": "user"} if each["role"] == "system" and not system else each for each in plain])


def _merged(messages: Sequence[Message]) -> list[Message]:
    """Plain turns in a row by one role become one."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] and len(merged[-1]) == len(message) == 2:
            message = {**message, "content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged


def _with_short_ids(message: Message) -> Message:
    """Mistral's have nine letters or digits."""

    def short(id: str) -> str:
        return id if len(id) == 9 and id.isalnum() else blake2b(id.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": short(message["tool_call_id"])} if message["role"] == "tool" else message


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each further call of a turn moves to just before its result."""
    turns, waiting = list[Message](), dict[str, Message]()
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting |= {call["id"]: {**message, "content": "", "tool_calls": [call]} for call in calls}
        else:
            turns += filter(None, (waiting.pop(message.get("tool_call_id", ""), None), message))
    return turns
