"""What a caller can ask of a chat model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zerostream.core.errors import RequestError
from zerostream.core.parameters import (
    Parameters,
    parameter,
    path_parameter,
    salt_parameter,
    sampling_parameter,
    seed_parameter,
)
from zerostream.core.requests import check_size, checked_text
from zerostream.workloads.text.dialogue import Message
from zerostream.workloads.text.grammar import checked_json
from zerostream.workloads.text.tools import NAME

DEFAULT_MAX_TOKENS = 256
MAX_CHARACTERS = MAX_CONVERSATION_CHARACTERS = 1_000_000
CHARACTERS_PER_TOKEN = 16
"""A conversation that has more for each token of the context is refused without being tokenised."""
MAX_MESSAGES = 10_000
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 200
ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class TextParameters(Parameters):
    prompt: str = parameter("The user's message.", "", limit=MAX_CHARACTERS, metavar="PROMPT")
    max_tokens: int | None = parameter(
        f"The most tokens to make. The default is {DEFAULT_MAX_TOKENS}.", what="token limit", metavar="N"
    )
    seed: int | None = seed_parameter()
    temperature: float | None = sampling_parameter("temperature")
    top_k: int | None = sampling_parameter("top_k")
    top_p: float | None = sampling_parameter("top_p")
    repetition_penalty: float | None = sampling_parameter("repetition_penalty")
    path: str = path_parameter()
    messages: list[dict[str, Any]] | None = parameter(
        f"The conversation so far, each message a role ({', '.join(ROLES)}) and a content. A prompt comes after it.",
        kw_only=True,
        flag=False,
    )
    stop: list[str] | None = parameter(
        "Strings that end the reply, and are left out of it.", kw_only=True, action="append", metavar="TEXT"
    )
    think: bool = parameter("Let a model that can, such as Qwen3, think before it answers.", False, kw_only=True)
    presence_penalty: float = parameter(
        "From -2 to 2. Taken from the logit of each token that the reply has.", 0.0, kw_only=True, metavar="P"
    )
    frequency_penalty: float = parameter(
        "From -2 to 2. The same, for each time that the reply has it.", 0.0, kw_only=True, metavar="F"
    )
    min_p: float = parameter(
        "Leave out tokens that are less likely than this share of the likeliest.", 0.0, kw_only=True, metavar="P"
    )
    tools: list[dict[str, Any]] | None = parameter(
        "Functions that the reply may call, in OpenAI's form.", kw_only=True, flag=False
    )
    tool_choice: dict[str, Any] | str | None = parameter(
        "auto, none, required, a function, or allowed_tools.", kw_only=True, flag=False
    )
    parallel_tool_calls: bool = parameter("Whether a reply may make several calls.", True, kw_only=True, flag=False)
    response_format: dict[str, Any] | None = parameter(
        "Hold the reply to JSON, or to a JSON schema, in OpenAI's form.", kw_only=True, flag=False
    )
    cache_salt: str = salt_parameter()


def checked_conversation(given: TextParameters, limit: int = MAX_CONVERSATION_CHARACTERS) -> list[Message]:
    messages = [] if given.messages is None else given.messages
    if not isinstance(messages, list | tuple) or len(messages) > MAX_MESSAGES:
        raise RequestError(f"The messages must be a list of at most {MAX_MESSAGES:,}.")
    conversation, length = [], len(given.prompt)
    check_size(given.prompt, "prompt", limit)
    for number, message in enumerate(messages, 1):
        conversation.append(checked := _message(message, number, limit))
        if (length := length + len(checked["content"]) + len(str(checked.get("tool_calls", "")))) > limit:
            raise RequestError(f"The conversation is too long: the limit is {limit:,} characters.")
    if given.prompt or not any(message["content"].strip() for message in conversation):
        what = "conversation" if conversation and not given.prompt else "prompt"
        conversation.append({"role": "user", "content": checked_text(given.prompt, what, limit)})
    return conversation


def _message(message: Any, number: int, limit: int) -> Message:
    if not isinstance(message, Mapping) or (role := message.get("role")) not in ROLES:
        raise RequestError(f"Message {number} needs a role: {', '.join(ROLES)}.")
    known = ("role", "content", *{"assistant": ["tool_calls"], "tool": ["tool_call_id", "name"]}.get(role, ()))
    if others := [str(key) for key, value in message.items() if value and key not in known]:
        raise RequestError(f"Message {number} has {others[0][:40]!r}, and its role takes only {', '.join(known[1:])}.")
    calls, content = message.get("tool_calls"), message.get("content")
    if not isinstance(content := "" if calls and content is None else content, str):
        raise RequestError(f"The content of message {number} must be a string, not {type(content).__name__}.")
    if content.replace("\ufeff", "").strip():  # a reply that was stopped at once is empty, and still a turn
        content = checked_text(content, f"content of message {number}", limit)
    checked: Message = {"role": role, "content": content}
    if role == "tool":
        checked["tool_call_id"] = checked_text(message.get("tool_call_id"), f"tool_call_id of message {number}", 1000)
    if calls:
        calls = checked_json(calls, f"tool_calls of message {number}", limit)
        checked["tool_calls"] = [_call(call, number, limit) for call in (calls if isinstance(calls, list) else [None])]
    return checked


def _call(call: Any, number: int, limit: int) -> dict[str, Any]:
    match call:
        case {"id": str(id), "function": {"name": str(name), **rest}} if NAME.fullmatch(name):
            arguments = rest.get("arguments") or {}
        case _:
            raise RequestError(
                f"The tool_calls of message {number} must be a list, each with an id and a function's name."
            )
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError, RequestError):  # a model may write them badly, or be cut off
            arguments = checked_json(json.loads(arguments), "arguments", limit)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def checked_range(value: float, what: str, lowest: float, highest: float) -> float:
    if not lowest <= value <= highest:
        raise RequestError(f"{what} must be from {lowest} to {highest}, not {value}.")
    return float(value)


def checked_stop(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOPS:
        raise RequestError(f"The stop strings must be a list of at most {MAX_STOPS}.")
    for text in strings:
        if not isinstance(text, str) or not text:
            raise RequestError("Each stop string must be a string that is not empty.")
        check_size(text, "stop string", MAX_STOP_CHARACTERS)
    return tuple(strings)
