"""What a caller can ask of a chat model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from zerostream.core.errors import RequestError
from zerostream.core.parameters import Parameters, parameter, path_parameter, sampling_parameter, seed_parameter
from zerostream.core.requests import check_size, checked_text

DEFAULT_MAX_TOKENS = 256
MAX_CHARACTERS = 16_000
MAX_MESSAGES, MAX_CONVERSATION_CHARACTERS = 1000, 32_000
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 200
ROLES = ("system", "user", "assistant")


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
    messages: list[dict[str, str]] | None = parameter(
        f"The conversation so far, each message a role ({', '.join(ROLES)}) and a content. A prompt comes after it.",
        kw_only=True,
        flag=False,
    )
    stop: list[str] | None = parameter(
        "Strings that end the reply, and are left out of it.", kw_only=True, action="append", metavar="TEXT"
    )
    think: bool = parameter("Let a model that can, such as Qwen3, think before it answers.", False, kw_only=True)


def checked_conversation(given: TextParameters) -> list[dict[str, str]]:
    messages = [] if given.messages is None else given.messages
    if not isinstance(messages, list | tuple) or len(messages) > MAX_MESSAGES:
        raise RequestError(f"The messages must be a list of at most {MAX_MESSAGES:,}.")
    conversation, length = [], len(given.prompt)
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise RequestError(f"Message {number} needs a role: {', '.join(ROLES)}.")
        if others := [str(key) for key, value in message.items() if value and key not in ("role", "content")]:
            raise RequestError(f"Message {number} has {others[0][:40]!r}, and only a role and a content are supported.")
        if not isinstance(content := message.get("content"), str):
            raise RequestError(f"The content of message {number} must be a string, not {type(content).__name__}.")
        if (length := length + len(content)) > MAX_CONVERSATION_CHARACTERS:
            raise RequestError(
                f"The conversation is too long: the limit is {MAX_CONVERSATION_CHARACTERS:,} characters."
            )
        if content.replace("\ufeff", "").strip():  # a reply that was stopped at once is empty, and still a turn
            content = checked_text(content, f"content of message {number}", MAX_CONVERSATION_CHARACTERS)
        conversation.append({"role": message["role"], "content": content})
    if given.prompt or not any(message["content"].strip() for message in conversation):
        what = "conversation" if conversation and not given.prompt else "prompt"
        conversation.append({"role": "user", "content": checked_text(given.prompt, what, MAX_CHARACTERS)})
    return conversation


def checked_stop(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOPS:
        raise RequestError(f"The stop strings must be a list of at most {MAX_STOPS}.")
    for text in strings:
        if not isinstance(text, str) or not text:
            raise RequestError("Each stop string must be a string that is not empty.")
        check_size(text, "stop string", MAX_STOP_CHARACTERS)
    return tuple(strings)
