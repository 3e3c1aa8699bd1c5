"""The two charts, as SVG. Colours are mid-tones that read on light and dark pages alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from html import escape

from optim import Speedup
from zerostream.compare.report import Ablation, Comparison
from zerostream.compare.tables import duration

WIDTH = 680
INK, FIRST, SECOND = "#7d8590", "#d97706", "#0d9488"


def arrivals(report: Comparison, width: int = WIDTH) -> str:
    """Output delivered against time, for a typical run of each arm."""
    left, right, top, bottom = 52, width - 24, 34, 206
    context, arms = report.context, report.arms[:2]
    last_ms = max([1e-3, *(ms for arm in arms for ms, _ in arm.arrivals)])
    most = max([1, *(steps for arm in arms for _, steps in arm.arrivals)])
    x, y = _scale(0, last_ms, left, right), _scale(0, most, bottom, top)
    parts = [_text(left, 14, f"{context.step_name}s delivered")]
    for share in (0, 0.25, 0.5, 0.75, 1):
        steps = round(most * share)
        parts += [
            _line(left, y(steps), right, y(steps), INK, 'opacity=".2"'),
            _text(left - 8, y(steps) + 4, str(steps), "end"),
            _text(x(last_ms * share), bottom + 18, duration(last_ms * share), "middle"),
        ]
    if context.step_seconds:
        until = min(last_ms, most * context.step_seconds * 1e3)
        parts.append(
            _line(left, bottom, x(until), y(until / 1e3 / context.step_seconds), INK, 'stroke-dasharray="5 4"')
        )
        parts.append(_text(right, 14, "- - real time", "end"))
    for index, (arm, colour) in enumerate(zip(arms, (FIRST, SECOND), strict=True)):
        path = "".join(f"H{x(ms):.1f}V{y(steps):.1f}" for ms, steps in arm.arrivals)
        parts.append(f'<path d="M{left} {bottom}{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        parts.append(_text(right - 190 + 50 * index, 14, f"● {'AB'[index]}", colour=colour))
    return _svg(width, bottom + 28, "When each arm's chunks arrived", parts)


def effects(report: Ablation, width: int = WIDTH) -> str:
    """Each switch's two speed-ups with their intervals, on a log axis. Left of 1× is slower."""
    left, right, top, row = 130, width - 60, 34, 44
    bottom = top + row * len(report.effects)
    speedups = [speedup for effect in report.effects for speedup in (effect.alone, effect.in_all)]
    # An early round's interval can be huge, and is cut off rather than allowed to squash the rest.
    ratios = [end for each in speedups for end in (max(each.low, each.ratio / 2), min(each.high, each.ratio * 2))]
    lowest, highest = math.log(min([0.8, *ratios]) / 1.15), math.log(max([1.5, *ratios]) * 1.15)
    along = _scale(lowest, highest, left, right)

    def x(ratio: float) -> float:
        return along(min(highest, max(lowest, math.log(ratio))))

    def mark(speedup: Speedup, y: float, colour: str) -> str:
        if speedup.low == speedup.high == 1:  # the switch did not run
            return ""
        return (
            _line(x(speedup.low), y, x(speedup.high), y, colour, 'stroke-width="2.5"')
            + f'<circle cx="{x(speedup.ratio):.1f}" cy="{y}" r="4" fill="{colour}"/>'
            + _text(x(speedup.high) + 9, y + 4, f"{speedup.ratio:.2f}×", colour=colour)
        )

    parts = [_text(left, 14, "● added alone", colour=FIRST), _text(left + 120, 14, "● within all-on", colour=SECOND)]
    for tick in (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20):
        if lowest <= math.log(tick) <= highest:
            parts.append(_line(x(tick), top - 6, x(tick), bottom, INK, "" if tick == 1 else 'opacity=".2"'))
            if width >= WIDTH or tick not in (0.75, 1.5, 3):  # a phone has no room for these
                parts.append(_text(x(tick), bottom + 16, f"{tick:g}×", "middle"))
    for index, effect in enumerate(report.effects):
        middle = top + row * (index + 0.5)
        parts += [
            _text(left - 12, middle + 4, effect.switch, "end"),
            mark(effect.alone, middle - 8, FIRST),
            mark(effect.in_all, middle + 8, SECOND),
        ]
    return _svg(width, bottom + 26, "The speed-up of each switch, with 95% intervals", parts)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, style: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}" {style}/>'


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def _svg(width: int, height: int, title: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="12.5"><title>{escape(title)}</title>{"".join(parts)}</svg>'
    )
