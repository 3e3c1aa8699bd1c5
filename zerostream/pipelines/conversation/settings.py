"""What a caller can ask of a call, and its checks, which may read files and load a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from optim import Options
from zerostream.core.errors import RequestError
from zerostream.core.parameters import OPEN, Parameters, parameter, path_parameter, sampling_parameter, seed_parameter
from zerostream.core.requests import Request, as_request_error, checked_count, checked_seed
from zerostream.core.workload import Workload
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.text.tools import checked_tools
from zerostream.workloads.transcription import smart_turn

INSTRUCTIONS = "You are a voice assistant. Your replies are spoken aloud, so keep them short, plain and friendly."
MAX_INSTRUCTION_CHARACTERS = 100_000
MAX_TOKENS = 1024
"""In an answer, which is over five minutes of speech."""
EAGERNESS = {"low": 8.0, "medium": 4.0, "high": 2.0}
"""The seconds that `semantic_vad` waits for a turn that sounds unfinished."""
MODELS = ("transcription", "text", "speech")


@dataclass(frozen=True, kw_only=True)
class ConversationParameters(Parameters):
    instructions: str = parameter("The system message.", "", limit=MAX_INSTRUCTION_CHARACTERS)
    speaker: str | None = parameter("A preset voice.")
    voice: Path | Voice | None = parameter("A saved voice.")
    instruct: str | None = parameter("How to speak, or a description of the voice.")
    model: str | None = parameter("One of the speech models on offer.")
    speed: float = parameter("The pace, from 0.25 to 4.", 1.0)
    max_frames: int | None = parameter("The most frames of 80 ms in an answer.")
    language: str | None = parameter("The caller's, as a name or a code. The default is to detect it.")
    prompt: str | None = parameter("Names and spellings for Whisper to expect.")
    turn_detection: str = parameter(
        "What ends a turn.", "semantic_vad", choices=("semantic_vad", "server_vad", "manual")
    )
    threshold: float = parameter("The probability above which a sound is speech.", 0.5)
    prefix_ms: int = parameter("The audio that is kept from before speech starts.", 300)
    silence_ms: int = parameter("The silence that ends a turn, with server_vad.", 500)
    eagerness: str = parameter("How soon semantic_vad gives up waiting.", "medium", choices=tuple(EAGERNESS))
    responds: bool = parameter("Answer each turn without being asked.", True)
    interrupts: bool = parameter("Stop an answer when the caller speaks.", True)
    spoken: bool = parameter("Say the answers. Otherwise they are only written.", True)
    transcribes_only: bool = parameter("Make no answers, and give a turn's words while it goes on.", False)
    tools: list[dict[str, Any]] | None = parameter("Functions that an answer may call, as a chat request takes them.")
    tool_choice: dict[str, Any] | str | None = parameter("auto, none, required, or a function.")
    max_tokens: int = parameter("The most tokens in an answer.", MAX_TOKENS, what="token limit")
    temperature: float | None = sampling_parameter("temperature")
    cache_salt: str = parameter("Share cached prompts only with requests that give the same string.", "")
    seed: int | None = seed_parameter()
    path: str = path_parameter()
    use: Options | str | None = parameter("The switches. The default is each model's own.")


@dataclass(frozen=True)
class CallSettings:
    given: ConversationParameters
    """With the `turn_detection` that can really be had."""
    speech: Request | None
    """For a text that is streamed in."""
    options: Options | None
    shared: bool
    smart_turn: Path | None
    notes: tuple[str, ...]

    @property
    def chat(self) -> dict[str, Any]:
        """A chat request's parameters, apart from its messages and its seed."""
        names = ("tools", "tool_choice", "max_tokens", "temperature", "cache_salt", "path")
        return {name: getattr(self.given, name) for name in names}

    @property
    def system(self) -> dict[str, str]:
        return {"role": "system", "content": self.given.instructions.strip() or INSTRUCTIONS}


def needed_models(transcribes_only: bool, remote_chat: bool) -> tuple[str, ...]:
    return MODELS[:1] if transcribes_only else tuple(name for name in MODELS if name != "text" or not remote_chat)


def checked_settings(
    workloads: Mapping[str, Workload], given: ConversationParameters, shared: bool = False, remote_chat: bool = False
) -> CallSettings:
    """`shared` is as a request's."""
    needed = needed_models(given.transcribes_only, remote_chat)
    if missing := [name for name in needed if name not in workloads]:
        raise RequestError(f"This needs a {missing[0]} model, and none is served.")
    if not 0 < given.threshold < 1:
        raise RequestError(f"The threshold must be between 0 and 1, not {given.threshold}.")
    checked_count(given.prefix_ms, "The prefix, in ms,", 0, 5000)
    checked_count(given.silence_ms, "The silence, in ms,", 0, 10_000)
    checked_seed(given.seed)
    given = replace(given, max_tokens=min(checked_count(given.max_tokens, "The token limit"), MAX_TOKENS))
    with as_request_error():
        options = given.use if given.use is None or isinstance(given.use, Options) else Options.parse(given.use)
    whisper: Any = workloads["transcription"]
    whisper.load()
    whisper.request(
        file=(np.zeros(16_000, np.float32), 16_000), language=given.language, prompt=given.prompt, vad=False
    )

    model, cause = smart_turn.find() if given.turn_detection == "semantic_vad" else (None, None)
    notes = (f"Turns end by server_vad, as Smart Turn's weights cannot be had: {cause}",) if cause else ()
    given = replace(given, turn_detection="server_vad") if cause else given
    speech = None
    if given.spoken and not given.transcribes_only:
        voice = {
            name: getattr(given, name) for name in ("speaker", "voice", "instruct", "model", "speed", "max_frames")
        }
        speech = replace(workloads["speech"].request(OPEN, path=given.path, **voice), shared=shared)
    settings = CallSettings(given, speech, options, shared, model, notes)
    checked_tools(given.tools, given.tool_choice)
    if "text" in needed:
        workloads["text"].request("Hello.", messages=[settings.system], **settings.chat)
    return settings
