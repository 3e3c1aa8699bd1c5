"""What a caller can ask of video."""

from __future__ import annotations

from dataclasses import dataclass

from zerostream.core.parameters import Parameters, parameter, seed_parameter
from zerostream.workloads.video.request import DECODERS, DEFAULT_SECONDS, MAX_CHARACTERS, MAX_TIMELINE_CHARACTERS


@dataclass(frozen=True)
class VideoParameters(Parameters):
    prompt: str = parameter(
        "What to show. Long, concrete descriptions work best.", "", limit=MAX_CHARACTERS, metavar="PROMPT"
    )
    seconds: float | None = parameter(
        f"The length, rounded up to whole blocks. The default is {DEFAULT_SECONDS}.", what="length", metavar="S"
    )
    blocks: int | None = parameter(
        "The length in blocks of 0.75 s, in place of seconds.", what="number of blocks", metavar="N"
    )
    timeline: str | None = parameter(
        "Later prompts, one a line: 'SECONDS: PROMPT' or 'SECONDS cut: PROMPT'.",
        limit=MAX_TIMELINE_CHARACTERS,
        action="append",
        metavar="LINE",
    )
    decoder: str = parameter("taehv, or wan for the slower and sharper Wan VAE.", DECODERS[0], choices=DECODERS)
    seed: int | None = seed_parameter()
    size: str | None = parameter(
        "WIDTHxHEIGHT, in multiples of 16. The default is the model's own, 832x480.",
        limit=100,
        kw_only=True,
        metavar="WxH",
    )
    live: bool = parameter("Keep just ahead of playback, so that it can be steered.", False, kw_only=True, flag=False)
