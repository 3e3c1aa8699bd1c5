"""Reading a caller's JSON. Nothing in it is ignored, unless it is known to change nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from zerostream.frontends.http.errors import HttpError, invalid, unsupported

KINDS = {str: "a string", bool: "true or false", float: "a number", dict: "an object", list: "a list"}
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}


class Fields:
    """An object whose fields are taken one by one. A field that is null counts as left out."""

    def __init__(self, content: Any, name: str = "") -> None:
        if not isinstance(content, dict):
            raise invalid(name or None, f"{name or 'The JSON'} must be an object.")
        self.left = {key: value for key, value in content.items() if value is not None}
        self._prefix = name and f"{name}."

    @classmethod
    def parse(cls, text: bytes | str) -> Fields:
        try:
            return cls(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise HttpError(400, "invalid_json", f"This is not valid JSON: {error}.") from error

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        if name not in self.left:
            return default
        value = self.left.pop(name)
        if type(value) not in ((int, float) if kind is float else (kind,)):
            raise invalid(self._prefix + name, f"{self._prefix}{name} must be {KINDS[kind]}.")
        return value

    def require(self, name: str, kind: type) -> Any:
        if name not in self.left:
            raise HttpError(400, "missing_parameter", f"{self._prefix}{name} is required.", self._prefix + name)
        return self.take(name, kind)

    def choose(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        if (value := self.take(name, str, choices[0])) not in choices:
            raise invalid(self._prefix + name, f"{self._prefix}{name} must be one of {', '.join(choices)}.")
        return value

    def inner(self, name: str) -> Fields:
        return Fields(self.take(name, dict, {}), self._prefix + name)

    def each(self, name: str) -> list[Fields]:
        return [Fields(item, f"{self._prefix}{name}[{at}]") for at, item in enumerate(self.take(name, list, []))]

    def refuse(self, neutral: Mapping[str, tuple[Any, ...]]) -> None:
        """These features are missing here, so each field may have only a value that asks for nothing."""
        for name, values in neutral.items():
            if name in self.left and self.left.pop(name) not in values:
                raise unsupported(self._prefix + name)

    def finish(self) -> None:
        for name in self.left:
            if name not in BOOKKEEPING:
                raise unsupported(self._prefix + name)
