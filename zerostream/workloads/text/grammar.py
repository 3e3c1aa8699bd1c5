"""Constrained decoding: from JSON schemas to a grammar, and from a grammar to the tokens that may come next."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from zerostream.core.errors import RequestError, RunError
from zerostream.workloads.text import grammar_check

MAX_SCHEMA_CHARACTERS, MAX_DEPTH = 100_000, 64
# With free whitespace a small model can write nothing else until its token limit.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def checked_json(value: Any, what: str, limit: int = MAX_SCHEMA_CHARACTERS) -> Any:
    """A copy of `value` that is plain JSON, and neither too large nor too deep."""
    for count, depth in enumerate(_depths(value)):
        if depth > MAX_DEPTH:
            raise RequestError(f"The {what} is too deep: the limit is {MAX_DEPTH} levels.")
        if count > limit:
            raise RequestError(f"The {what} is too large: the limit is {limit:,} characters.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"The {what} is not valid JSON: {str(error)[:100]}.") from error
    if len(text) > limit:
        raise RequestError(f"The {what} is too large: {len(text):,} characters, and the limit is {limit:,}.")
    return json.loads(text)


def _depths(value: Any, depth: int = 0) -> Iterator[int]:
    yield depth
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _depths(each, depth + 1)


def schema_rule(schema: Any) -> str:
    """The body of a Lark rule for the values that `schema` allows."""
    if not isinstance(schema, dict):
        raise RequestError("The schema must be an object.")
    return f"%json {json.dumps({**schema, 'x-guidance': LAYOUT})}"


def checked_grammar(grammar: str) -> str:
    """A keyword that cannot be enforced is refused."""
    if problem := _problem(grammar):
        raise RequestError(f"The schema cannot be used: {problem}.")
    return grammar


@lru_cache(64)
def _problem(grammar: str) -> str:
    done = subprocess.run([sys.executable, "-P", grammar_check.__file__], input=grammar.encode(), capture_output=True)
    if b"ModuleNotFoundError" in done.stderr:
        raise RunError("Holding a reply to a schema needs llguidance: pip install llguidance.")
    if done.returncode:
        return "it is too deep, or takes too long to compile"
    return done.stdout.decode().partition("\n")[0].rpartition("JSON schema: ")[2].partition(". Enable ")[0][:200]


def format_rule(response_format: Any) -> str | None:
    """For OpenAI's `response_format`. Plain text has no rule."""
    if response_format is None:
        return None
    given = checked_json(response_format, "response format")
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return schema_rule({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema_rule(schema)
    raise RequestError(
        "The response format must have the type text, json_object, or json_schema with a json_schema.schema."
    )


class Matcher:
    """One reply's place in its grammar. Its methods may be slow, release the GIL, and give a bit for each token."""

    def __init__(self, grammar: str, vocabulary: Callable[[], Any]) -> None:
        self._grammar, self._vocabulary = grammar, vocabulary

    def begin(self) -> bytes:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(self._vocabulary(), self._grammar, log_level=0)
        return self._mask()

    def advance(self, token: int) -> bytes:
        self._matcher.consume_token(token)
        return self._mask()

    def _mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("\n")[0]
            raise RunError(f"The reply cannot be held to its schema: {problem[:200]}.")
        if not self._matcher.is_accepting() and self._matcher.is_stopped():
            raise RunError("The reply cannot be held to its schema: no value completes it.")
        return mask
