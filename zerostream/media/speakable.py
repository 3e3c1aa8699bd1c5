"""A chat model's reply as it should be said: without its Markdown, its emoji, its code or its thinking."""

from __future__ import annotations

import re

_EMOJI = (
    "\U0001f000-\U0001faff\u2190-\u21ff\u2300-\u23ff\u25a0-\u27bf\u2b00-\u2bff\ufe0f\u200d\u20e3\U000e0020-\U000e007f"
)
_HIDDEN = re.compile(r"<think>.*?(?:</think>|\Z)|```.*?(?:```|\Z)", re.DOTALL)
_UNSETTLED = re.compile(r"\[[^\]\n]{0,200}(?:\](?:\([^)\s]{0,2000})?)?\Z|</?[a-z]{0,12} ?/?\Z")
"""What may yet become a link or a tag."""
_RULES = [
    (re.compile(pattern, re.MULTILINE), said)
    for pattern, said in (
        (r"!?\[([^\]\n]{0,200})\]\([^)\s]{0,2000}\)", r"\1"),
        (r"</?[a-z]{1,12} ?/?>", " "),
        (rf"[{_EMOJI}]", " "),
        (r"^[ \t|:=*_-]+$", ""),  # a rule, or the line under a table's head
        (r"^[ \t]*(?:(?:#{1,6}|[-*+•])[ \t]+|>[ \t]*)+|^[ \t]*\||\|[ \t]*$", ""),
        (r"[ \t]*\|", ","),
        (r"(?<=\d) ?\* ?(?=\d)", " × "),
        (r"\*|`|~~|(?<![^\W_])_+|_+(?![^\W_])", ""),
        (r"(?<=\w)[ \t]*\n", ".\n"),  # a heading or an entry of a list is a sentence
        (r"\s+(?=[.,!?])(?!\.\w)", ""),
        (r"\s+", " "),
    )
]


def speakable(text: str) -> str:
    text = _HIDDEN.sub("\n", text)
    for pattern, said in _RULES:
        text = pattern.sub(said, text)
    return text.strip()


class SpeakableText:
    """The same for a text that comes in pieces. What `add` and then `finish` return joins to `speakable` of it all."""

    def __init__(self) -> None:
        self._written, self._said = "", 0

    def add(self, piece: str) -> str:
        self._written += piece
        text = _HIDDEN.sub("\n", self._written)
        text = text[: found.start()] if (found := _UNSETTLED.search(text)) else text
        said = speakable(text)
        # Signs mean what the next word makes of them.
        return self._beyond(said[: next((at + 1 for at in reversed(range(len(said))) if said[at].isalnum()), 0)])

    def finish(self) -> str:
        said = speakable(self._written)
        return self._beyond(said) if any(map(str.isalnum, said)) else ""

    def _beyond(self, said: str) -> str:
        new, self._said = said[self._said :], max(self._said, len(said))
        return new
