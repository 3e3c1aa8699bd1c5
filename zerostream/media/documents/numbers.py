"""Numbers that are not part of the line: powers and fractions are said, and note marks and line numbers are not."""

from __future__ import annotations

import re
import unicodedata
from itertools import pairwise

_RAISE = str.maketrans("0123456789+-−–n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻ⁿ")
_LOWER = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_UP = "[⁰¹²³⁴-⁹]"
_FRACTION = re.compile(rf"({_UP}+) ?(?:[/⁄] ?([₀-₉]+)|⁄(\d+))")
_RAISED = re.compile(rf"\[\^[^\]\s]{{1,40}}\]|(?<=\S)\[\d{{1,3}}\]|(?P<number>{_UP}+(?:[,–]{_UP}+)*)|(?P<sign>[†‡]+)")
_SHORT_WORDS = "am an as at be by do go he is it me my no of on or so to up us we".replace(" ", "|")
_BASE = re.compile(
    rf"(?:(?<!\d)(?!(?:1[1-9]|20)\d\d\)?$)\d+\)?|[⁺⁻]|(?<![^\W\d])[^\W\d]\)"  # a number that is not a year, or a sum
    rf"|(?<![^\W\d])(?!(?i:{_SHORT_WORDS})$)(?:[A-Za-zµÅ\u0370-\u03ff]{{1,2}}|sec|min|mol|rad|sin|cos|tan|log))$"
)
"""What can be raised to a power."""
_SENTENCE_START = re.compile(r"(?:^|\n|[.!?;:,][”’\"']? )$")
_IN_THE_MARGIN = re.compile(r"^ *(\d{0,4}[05])(?: {2,}|\t)(?=\s*\S)|(?<=\S)(?: {2,}|\t)\s*(\d{0,4}[05])\s*$")


def raised(text: str, before: str) -> str:
    """Text that is set above the line, as plain text would have it. `before` is what it follows."""
    text = text.strip()
    if re.fullmatch(r"[-−–+]?\d+", text) or (text == "n" and _BASE.search(before[-12:])):
        return text.translate(_RAISE)
    after_a_stop = re.search(r"[.,;:!?”’\"]$", before) and not re.search(r"\d\.$", before[-2:] * (text in "ao"))
    if re.fullmatch(r"[*†‡§]+|\[\w{1,4}\]|\(\d+\)|\d+(, ?\d+|–\d+)+", text) or (len(text) == 1 and after_a_stop):
        return ""
    if re.search(r"[\d+−]|^[ijkmxyz]$|^-", text) and _BASE.search(before[-12:]):
        return f"^({text})" if len(text) > 1 else f"^{text}"
    return text  # as in 4th, or Mme


def lowered(text: str, before: str) -> str:
    return text.translate(_LOWER) if re.search(rf"{_UP} ?[/⁄] ?$", before[-4:]) else text


def without_marks(text: str) -> str:
    """Fractions are brought down to the line, powers stay raised, and note marks and verse numbers go."""

    def fraction(found: re.Match[str]) -> str:
        whole = found.string[: found.start()][-1:].isdecimal()
        return " " * whole + unicodedata.normalize("NFKC", f"{found[1]}/{found[2] or found[3]}")

    def mark(found: re.Match[str]) -> str:
        before = found.string[max(0, found.start() - 12) : found.start()]
        if found["sign"]:
            return found[0] if not before.strip() or before[-1].isspace() else ""
        if not found["number"] or _SENTENCE_START.search(before):
            return ""
        return found[0] if before[-1] == " " or _BASE.search(before) else ""  # after a space, as in ¹⁴C

    return _RAISED.sub(mark, _FRACTION.sub(fraction, text))


def without_line_numbers(text: str) -> str:
    """Numbers that stand apart at either end of a line, if they count the lines between them."""
    lines = text.split("\n")
    filled = (index for index, line in enumerate(lines) if line.strip())
    numbered = [
        (index, int(found[1] or found[2]) - count)
        for count, index in enumerate(filled)
        if (found := _IN_THE_MARGIN.search(lines[index]))
    ]
    for index in {index for pair in pairwise(numbered) if pair[0][1] == pair[1][1] for index, _ in pair}:
        lines[index] = _IN_THE_MARGIN.sub("", lines[index], count=1)
    return "\n".join(lines)
