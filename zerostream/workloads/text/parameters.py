"""What a caller can ask of a chat model."""

from __future__ import annotations

from dataclasses import dataclass

from zerostream.core.parameters import Parameters, parameter, path_parameter, sampling_parameter, seed_parameter

DEFAULT_MAX_TOKENS = 256
MAX_CHARACTERS = 16_000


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
