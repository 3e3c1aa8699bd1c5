"""A session's settings: as clients write them, as they are echoed, and as a call's parameters."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from zerostream.frontends.http.backend import Backend
from zerostream.frontends.http.bodies import Body, Bounded, Number, must, only
from zerostream.frontends.http.errors import invalid, unsupported
from zerostream.frontends.http.speech import Speed, VoiceName
from zerostream.media.encoders import SAMPLE_RATE
from zerostream.pipelines.conversation.settings import MAX_TOKENS, CallSettings

FORMATS = {"audio/pcm": ("pcm", SAMPLE_RATE), "audio/pcmu": ("ulaw", 8000), "audio/pcma": ("alaw", 8000)}
REPLACED = {"format", "voice", "tool_choice"}
"""An update merges into every other object."""
NULLABLE = {"turn_detection", "transcription"}
"""Null turns these off. Anywhere else it counts as left out."""
MAX_CHARACTERS = 1_000_000


def _token_limit(limit: Any) -> Any:
    if limit != "inf" and not (type(limit) is int and limit > 0):
        raise must('a whole number above 0, or "inf"')
    return limit


class AudioFormat(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Any = None

    def to_json(self) -> dict[str, Any]:
        return {"type": self.type, "rate": FORMATS[self.type][1]}


class TurnDetection(Body):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: Number = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"


class InputTranscription(Body):
    model: str = "whisper-1"
    language: str | None = None
    languages: Annotated[list[str], Bounded] = []
    prompt: str | None = None
    keywords: Annotated[list[str], Bounded] = []


class AudioInput(Body):
    format: AudioFormat = AudioFormat()
    turn_detection: TurnDetection = TurnDetection()
    transcription: InputTranscription = InputTranscription()


class AudioOutput(Body):
    format: AudioFormat = AudioFormat()
    voice: VoiceName = None
    speed: Speed = 1


class AudioSettings(Body):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class FunctionTool(Body):
    type: Annotated[Any, only("function")] = "function"
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class SessionSettings(Body):
    type: Literal["realtime", "transcription"] = "realtime"
    instructions: str = ""
    output_modalities: Annotated[Any, only(["audio"], ["text"])] = ["audio"]
    audio: AudioSettings = AudioSettings()
    tools: Annotated[list[FunctionTool], Bounded] = []
    tool_choice: Any = "auto"
    max_output_tokens: Annotated[Any, AfterValidator(_token_limit)] = "inf"
    prompt: Annotated[Any, only()] = None


@dataclass(frozen=True)
class RealtimeSession:
    given: dict[str, Any] = field(default_factory=dict)
    """The client's updates, merged."""
    settings: SessionSettings = field(default_factory=SessionSettings)
    own: dict[str, Any] = field(default_factory=dict)
    """zerostream's own settings among them, for speech."""

    def changed(self, update: dict[str, Any], where: str, backend: Backend) -> RealtimeSession:
        if len(json.dumps(given := _merged(self.given, update))) > MAX_CHARACTERS:
            raise invalid(where, f"The session's settings are too large: the limit is {MAX_CHARACTERS:,} characters.")
        settings, speech = SessionSettings.of(given, where), backend.service.workloads.get("speech")
        for side, format in (("input", settings.audio.input.format), ("output", settings.audio.output.format)):
            if format.rate not in (None, FORMATS[format.type][1]):
                raise unsupported(f"{where}.audio.{side}.format.rate")
        return RealtimeSession(given, settings, settings.own(speech and speech.parameters, where, alone=False))

    @property
    def voice(self) -> str:
        return chosen.id if (chosen := self.settings.audio.output.voice) else "alloy"

    @property
    def manual(self) -> bool:
        return self._input.get("turn_detection", True) is None

    @property
    def only_for_conversation(self) -> str | None:
        """The field, if any, that makes no sense where text is read aloud."""
        settings = self.settings
        forced = settings.tool_choice not in ("none", "auto")
        asked = {
            "tools": settings.tools,
            "tool_choice": forced,
            "output_modalities": "text" in settings.output_modalities,
        }
        return next((name for name, value in asked.items() if value), None)

    @property
    def expects_speech(self) -> bool:
        return bool(self._input.get("turn_detection"))

    def parameters(self, backend: Backend, model: str | None) -> dict[str, Any]:
        """For `ConversationParameters`."""
        settings, turns, heard = (
            self.settings,
            self.settings.audio.input.turn_detection,
            self.settings.audio.input.transcription,
        )
        transcribes = settings.type == "transcription"
        own = {name: self.own.get(name) for name in ("seed", "max_frames", "temperature", "use", "path")}
        return {
            **({} if transcribes else backend.voices.parameters(self.voice, model)),
            **{name: getattr(backend.settings, name, None) if value is None else value for name, value in own.items()},
            "cache_salt": self.given.get("cache_salt"),
            "instruct": self.given.get("instruct"),
            "instructions": settings.instructions,
            "speed": settings.audio.output.speed,
            "spoken": "audio" in settings.output_modalities,
            "transcribes_only": transcribes,
            "tools": [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in settings.tools],
            "tool_choice": _nested(settings.tool_choice),
            "max_tokens": MAX_TOKENS if settings.max_output_tokens == "inf" else settings.max_output_tokens,
            "language": heard.language or (heard.languages[0] if len(heard.languages) == 1 else None),
            "prompt": ", ".join(filter(None, [heard.prompt, *heard.keywords])),
            "turn_detection": "manual" if self.manual else turns.type,
            "threshold": turns.threshold,
            "prefix_ms": turns.prefix_padding_ms,
            "silence_ms": turns.silence_duration_ms,
            "eagerness": turns.eagerness.replace("auto", "medium"),
            "responds": turns.create_response,
            "interrupts": turns.interrupt_response,
        }

    def to_json(self, checked: CallSettings | None = None) -> dict[str, Any]:
        """With the detection that is really used, once that is `checked`."""
        settings, audio = self.settings, self.settings.audio
        kind = checked.given.turn_detection if checked else audio.input.turn_detection.type
        named = {"eagerness"} if kind == "semantic_vad" else {"threshold", "prefix_padding_ms", "silence_duration_ms"}
        turns = audio.input.turn_detection.model_dump(include={"create_response", "interrupt_response", *named})
        heard = {
            "format": audio.input.format.to_json(),
            "turn_detection": None if self.manual else {"type": kind, **turns},
            "transcription": audio.input.transcription.model_dump(include={"model", "language", "prompt"}),
        }
        about: dict[str, Any] = {
            "type": settings.type,
            **({"notes": checked.notes} if checked and checked.notes else {}),
        }
        if settings.type == "transcription":
            return {**about, "object": "realtime.transcription_session", "audio": {"input": heard}}
        said = {"format": audio.output.format.to_json(), "voice": self.voice, "speed": audio.output.speed}
        echoed = {"instructions", "output_modalities", "tools", "tool_choice", "max_output_tokens"}
        about |= {"object": "realtime.session", **settings.model_dump(include=echoed)}
        return {**about, "audio": {"input": heard, "output": said}}

    @property
    def _input(self) -> dict[str, Any]:
        return self.given.get("audio", {}).get("input", {})


def _merged(old: dict[str, Any], update: dict[str, Any], depth: int = 4) -> dict[str, Any]:
    merged = dict(old)
    for name, value in update.items():
        if isinstance(value, dict) and name not in REPLACED and depth:
            merged[name] = _merged(old[name] if isinstance(old.get(name), dict) else {}, value, depth - 1)
        elif value is not None or name in NULLABLE:
            merged[name] = value
    return merged


def _nested(choice: Any) -> Any:
    """Chat names a function one level further in."""
    return (
        {"type": choice.get("type"), "function": {"name": choice.get("name")}} if isinstance(choice, dict) else choice
    )
