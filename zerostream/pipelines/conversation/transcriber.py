"""Whisper's part in a call: from a turn's samples to its words."""

from __future__ import annotations

import asyncio
import re
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zerostream.core.errors import ZerostreamError
from zerostream.core.pipeline import Scope
from zerostream.core.receipt import Receipt
from zerostream.core.state import Priority
from zerostream.media.recordings import Samples
from zerostream.pipelines.conversation.settings import CallSettings
from zerostream.workloads.transcription.parameters import TranscriptionParameters
from zerostream.workloads.transcription.voice_activity import SAMPLE_RATE

TELLING_SECONDS = 2
"""A shorter turn cannot show its language, and is taken to be in that of the last one that could."""
SEEDED_TOKENS = 4
"""For each second. Random weights never draw the end token."""
_SOUNDS = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|[♪♫]")
"""Whisper's notes of what is no speech, such as (coughs)."""
_MURMUR = re.compile(r"m+|h+m+|u+[hm]+|h+u+h+|a+h+|o+h+|e+r+m*|ugh|ahem|ha|p+f+t*|cough\w*|you")
"""The last is what Whisper makes of a click."""
_ASSENT = re.compile(r"\W*(m+\W?h+m+|uh\W?huh)\W*", re.IGNORECASE)
"""It answers a question. Over an answer that is playing, it only shows that the caller is listening."""


@dataclass(frozen=True)
class TurnWords:
    text: str = ""
    receipt: Receipt | None = None
    error: str | None = None
    begun: float = 0.0
    ended: float = 0.0
    """By `time.perf_counter`."""

    def says_something(self, seconds: float, playing: bool) -> bool:
        """For a short sound, in which Whisper may hear more words than there was time for."""
        if _ASSENT.fullmatch(self.text):
            return not playing
        words = re.findall(r"\w+", re.sub(r"['’]", "", self.text.lower()))
        plausible = len(words) <= 1 + 5 * seconds and (words != ["thank", "you"] or seconds > 0.3)
        return plausible and not all(map(_MURMUR.fullmatch, words))


class Transcriber:
    def __init__(self, scope: Scope) -> None:
        self.scope, self._language = scope, None

    async def __call__(self, samples: Samples, settings: CallSettings, urgent: bool = True) -> TurnWords:
        whisper: Any = self.scope.workloads["transcription"]
        given, begun, seconds = settings.given, time.perf_counter(), len(samples) / SAMPLE_RATE
        language = given.language or (self._language if seconds < TELLING_SECONDS else None)
        parameters = TranscriptionParameters(None, language, given.prompt, seed=0, vad=False, path=given.path)
        padded = np.pad(samples, (0, SAMPLE_RATE // 4))  # Whisper loses or invents words at an abrupt end
        try:
            request = replace(await asyncio.to_thread(whisper.check, parameters, padded), shared=settings.shared)
            if seeded := whisper.weights == "seeded":
                request = replace(request, max_steps=max(1, round(seconds * SEEDED_TOKENS)), fixed_length=True)
            request = replace(request, prebuffer=request.max_steps + 1)  # only its end is of use, so all of it is due
            priority = Priority.PROMISED if urgent else Priority.BACKGROUND
            with self.scope.start("transcription", request, settings.options, priority, begun) as child:
                *_, receipt = [event async for event in child]
        except ZerostreamError as error:
            return TurnWords(error=str(error), begun=begun, ended=time.perf_counter())
        if seconds >= TELLING_SECONDS:
            self._language = receipt.details.get("language")
        segments = (each for each in receipt.details.get("segments", ()) if not _looped(each))
        text = " ".join(_SOUNDS.sub(" ", "".join(each["text"] for each in segments)).split())
        if seeded:
            text = f"Speech of {seconds:.1f} s, in which random weights find no words." if seconds > 1 else "Speech."
        return TurnWords(text if any(map(str.isalnum, text)) else "", receipt, None, begun, time.perf_counter())


def _looped(segment: dict[str, Any]) -> bool:
    return bool(segment["compression_ratio"] > 2.4)
