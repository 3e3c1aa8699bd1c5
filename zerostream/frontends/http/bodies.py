"""What the models of bodies and socket events share, and their errors in OpenAI's shape."""

from __future__ import annotations

import json
from functools import cache
from itertools import chain, count
from typing import Annotated, Any, Self, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from zerostream.core.parameters import describe
from zerostream.frontends.http.errors import HttpError, invalid, unsupported

MAX_OBJECTS = 20_000
"""In one body. The event loop validates each, and nobody else is served meanwhile."""
MAX_NESTING = 128
"""Levels. What is much deeper could not be pickled for another process."""
MAX_ITEMS = 1000
"""In a list of messages or of their parts."""
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
RENAMED = {"text", "prompt", "speaker", "instruct", "model", "speed", "reference_text"}
"""The workloads' parameters that the protocols have their own way to give."""
WANTED = {
    **{"string_type": "a string", "bool_type": "true or false", "float_type": "a number", "list_type": "a list"},
    **{"dict_type": "an object", "model_type": "an object"},
}


def must(be: str) -> PydanticCustomError:
    """For a validator to raise."""
    return PydanticCustomError("must", "{be}", {"be": be})


def only(*neutral: object) -> AfterValidator:
    """For a feature that is missing here: its field may have only a value that asks for nothing."""

    def check(value: object) -> object:
        if value not in neutral:
            raise PydanticCustomError("unsupported", "")
        return value

    return AfterValidator(check)


def string_as(make: Any, other: type) -> BeforeValidator:
    """For a field that is either a string, which is short for what `make` makes of it, or an `other`."""

    def expand(value: object) -> object:
        if not isinstance(value, str | other):
            raise must("a string")
        return make(value) if isinstance(value, str) else value

    return BeforeValidator(expand)


def _number(value: object) -> object:
    if type(value) not in (int, float):  # a float would round a seed
        raise must("a number")
    return value


Number = Annotated[Any, AfterValidator(_number)]
Bounded = Field(max_length=MAX_ITEMS, fail_fast=True)


class Body(BaseModel):
    """A JSON object. A field that is null counts as left out, and those that it does not declare are kept."""

    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, content: Any) -> Any:
        return {key: value for key, value in content.items() if value is not None} if type(content) is dict else content

    @classmethod
    def of(cls, content: Any, *path: str) -> Self:
        """`path` leads to `content` from the top of the caller's JSON."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise _refusal(error.errors(include_input=False)[0], path) from None

    def own(self, parameters: Any, *path: str, alone: bool = True) -> dict[str, Any]:
        """zerostream's own settings, which a workload's `parameters` name, among the extra fields.

        If they must be `alone`, nothing else is ignored.
        """
        own = _own_model(parameters).of(self.model_extra, *path)
        if unknown := [name for name in own.model_extra or () if alone and name not in BOOKKEEPING]:
            raise unsupported(unknown[0])
        return {name: getattr(own, name) for name in own.model_fields_set & type(own).model_fields.keys()}


class TextPart(Body):
    type: Annotated[Any, only("text", "input_text", "output_text")] = None
    text: str


Content = Annotated[list[TextPart], Bounded, string_as(lambda text: [{"text": text}], list)]
"""Of a message: a string, or a list of parts."""


def text_of(content: list[TextPart]) -> str:
    return "\n".join(part.text for part in content)


def parse(text: bytes | str) -> Any:
    objects = count()

    def counted(content: dict[str, Any]) -> dict[str, Any]:
        if next(objects) == MAX_OBJECTS:
            raise invalid(None, f"The JSON has too many objects: the limit is {MAX_OBJECTS:,}.")
        return content

    try:
        content = json.loads(text, object_hook=counted)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, "invalid_json", f"This is not valid JSON: {error}.") from error
    level: list[Any] = [[content]]
    for _ in range(MAX_NESTING + 1):
        members = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        if not (level := [each for each in members if type(each) in (dict, list)]):
            return content
    raise invalid(None, f"The JSON is too deep: the limit is {MAX_NESTING} levels.")


@cache
def _own_model(parameters: Any) -> type[Body]:
    """None of them is a file, as a caller must not name the server's."""
    kinds = {str: str, bool: bool, int: Number, float: Number, dict: dict}
    fields: dict[str, Any] = {
        each.name: (kinds[kind], None)
        for each in (describe(parameters) if parameters else ())
        if (kind := get_origin(each.type) or each.type) in kinds and each.name not in RENAMED
    }
    return create_model("OwnSettings", __base__=Body, use=(str, None), **fields)


def _refusal(error: Any, path: tuple[str, ...]) -> HttpError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in (*path, *error["loc"]))
    param, kind, about = "".join(steps)[1:], error["type"], error.get("ctx", {})
    if kind == "missing":
        return HttpError(400, "missing_parameter", f"{param} is required.", param)
    if kind == "unsupported":
        return unsupported(param)
    if kind == "literal_error":
        wanted = "one of " + about["expected"].replace("'", "").replace(" or ", ", ")
    elif kind in ("too_long", "too_short"):
        wanted = f"a list of {'at most' if kind == 'too_long' else 'at least'} {about.get('max_length', 1):,}"
    else:
        wanted = WANTED.get(kind) or about.get("be") or f"valid ({error['msg']})"
    return invalid(param or None, f"{param or 'The JSON'} must be {wanted}.")
