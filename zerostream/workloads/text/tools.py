"""The tools that a request offers, in OpenAI's form, and the calls that a reply makes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from zerostream.core.errors import RequestError
from zerostream.workloads.text.grammar import checked_json

MAX_TOOLS, MAX_TOOLS_CHARACTERS = 512, 400_000
NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")

Tool = dict[str, Any]
"""`{"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON schema}}`."""


@dataclass(frozen=True)
class ToolCall:
    """A call, or in a chunk a piece of one: each has its `index`, `id` and `name`, and more of its `arguments`."""

    index: int
    id: str
    name: str
    arguments: str
    """JSON text."""

    def to_json(self) -> dict[str, Any]:
        """As an entry of an assistant message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [replace(parts[0], arguments="".join(part.arguments for part in parts)) for parts in calls.values()]


def name_of(tool: Tool) -> str:
    return tool["function"]["name"]


def checked_tools(tools: Any, choice: Any) -> tuple[list[Tool], list[Tool], bool]:
    """The tools to show the model, those of them that it may call, and whether it must call one."""
    if not isinstance(tools := tools or [], list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"The tools must be a list of at most {MAX_TOOLS}.")
    shown = [
        _tool(tool, number) for number, tool in enumerate(checked_json(tools, "list of tools", MAX_TOOLS_CHARACTERS), 1)
    ]
    if len(named := {name_of(tool): tool for tool in shown}) < len(shown):
        raise RequestError("Two tools have the same name.")

    def pick(wanted: Any) -> Tool:
        match wanted:
            case {"function": {"name": str(name)}} | {"name": str(name)} if name in named:
                return named[name]
        raise RequestError(f"The tool choice names no tool that is offered: {str(wanted)[:100]}.")

    match checked_json(choice, "tool choice"):
        case "none":
            return [], [], False
        case None | "auto":
            return shown, shown, False
        case "required":
            allowed, forced = shown, True
        case {"type": "function"} as wanted:
            allowed, forced = [pick(wanted)], True
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(wanted)}}:
            allowed, forced = list({name_of(tool): tool for tool in map(pick, wanted)}.values()), mode == "required"
        case _:
            raise RequestError("The tool choice must be none, auto, required, a function or allowed_tools.")
    if forced and not allowed:
        raise RequestError("The tool choice requires a call, and no tool is offered.")
    return shown if forced else allowed, allowed, forced


def _tool(tool: Any, number: int) -> Tool:
    match tool:
        case {"function": {"name": str(name), **rest}} if tool.get("type", "function") == "function":
            description, parameters = rest.get("description") or "", rest.get("parameters") or {}
        case _:
            raise RequestError(f'Tool {number} must be {{"type": "function", "function": {{"name": ...}}}}.')
    if not NAME.fullmatch(name):
        raise RequestError(f"The name of tool {number} must be 1 to 128 letters, digits, or any of _.:/-.")
    if not isinstance(description, str) or not isinstance(parameters, dict):
        raise RequestError(f"The description of the tool {name} must be a string, and its parameters an object.")
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
