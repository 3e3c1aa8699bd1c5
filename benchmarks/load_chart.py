"""First audio against throughput, for our closed-loop runs and for those that other servers have published."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

from zerostream.compare.charts import FIRST, INK, SECOND, WIDTH, _line, _scale, _svg, _text

PUBLISHED = {
    "ultra-qwen3-tts": [(64, 366, 80), (128, 546, 104), (512, 965, 257)],
    "vLLM-Omni 0.32": [(64, 369, 35), (128, 513, 55), (512, 649, 3900)],
    "sglang-omni": [(64, 270, 32), (128, 277, 1500)],
}
"""Clients, seconds of audio a second, and the median first audio in ms. On trained weights, and not reproduced."""


def chart(rows: list[dict[str, Any]]) -> str:
    speech = (row for row in rows if row["format"] == "pcm" and row["clients"] and not row["seeded"])
    ours = [(row["clients"], row["throughput"], row["first_ms"][0]) for row in speech]
    left, right, top, bottom = 56, WIDTH - 24, 56, 300
    most = 200 * math.ceil(1.1 * max(1000, *(rate for _, rate, _ in ours)) / 200)  # with room for the last label
    x, y = _scale(0, most, left, right), _scale(1, math.log10(5000), bottom, top)
    parts = [
        _text(left, 14, "Median first audio, ms. Points are marked with their number of clients."),
        _text(left, 32, "Dashed: published for trained weights, not reproduced. Solid: measured, on random weights."),
        _text(right, bottom + 36, "seconds of audio a second", "end"),
        *(_text(x(rate), bottom + 18, f"{rate:,}", "middle") for rate in range(0, most + 1, 200)),
    ]
    for ms in (10, 30, 100, 300, 1000, 3000):
        level = y(math.log10(ms))
        parts += [_line(left, level, right, level, INK, 'opacity=".2"'), _text(left - 8, level + 4, f"{ms:,}", "end")]
    for (name, points), colour in zip(
        {**PUBLISHED, "zerostream": ours}.items(), (FIRST, "#8b5cf6", INK, SECOND), strict=True
    ):
        at = [(x(rate), y(math.log10(ms))) for _, rate, ms in points]
        style = 'stroke-width="1.5" stroke-dasharray="5 4"' if name in PUBLISHED else 'stroke-width="2.5"'
        parts += [_line(*start, *end, colour, style) for start, end in pairwise(at)]
        for index, ((clients, *_), (across, down)) in enumerate(zip(points, at, strict=True)):
            parts.append(f'<circle cx="{across:.1f}" cy="{down:.1f}" r="3.5" fill="{colour}"/>')
            if index == len(at) - 1:
                parts.append(_text(across, down - 9, f"{name}, {clients}", "middle", colour))
            else:
                parts.append(_text(across + 6, down + 14, str(clients), colour=colour))
    return _svg(WIDTH, bottom + 44, "First audio against throughput", parts)
