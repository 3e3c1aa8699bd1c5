"""What has been said in a call, and the chat messages that it makes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from zerostream.media.text import UNSPACED
from zerostream.pipelines.conversation.messages import Item

MAX_ITEMS, MAX_CHARACTERS = 1000, 400_000
"""Whatever the model's context."""
BYTES_A_SECOND = 15
"""Of UTF-8 text, at a usual pace of speech."""
_PART_OF_A_WORD = re.compile(rf"\s*[^\s{UNSPACED}]*\Z")


class History:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.forgotten = 0

    def find(self, item_id: str | None) -> Item | None:
        return next((item for item in reversed(self.items) if item.id == item_id), None)

    def add(self, item: Item, after: str | None = None) -> str | None:
        """Returns the id of the item before it."""
        earlier = self.find(after)
        place = 0 if after == "root" else self.items.index(earlier) + 1 if earlier else len(self.items)
        self.items.insert(place, item)
        previous = self.items[place - 1].id if place else None
        while len(self.items) > MAX_ITEMS or sum(len(each.text) for each in self.items) > MAX_CHARACTERS:
            self.keep(without_oldest(self.items) or self.items[1:], self.items)
        return previous

    def update(self, item_id: str, **changes: Any) -> None:
        self.items = [replace(item, **changes) if item.id == item_id else item for item in self.items]

    def keep(self, kept: Sequence[Item], of: Sequence[Item]) -> None:
        """Forget the others among `of`."""
        lost, before = {item.id for item in of} - {item.id for item in kept}, len(self.items)
        self.items = [item for item in self.items if item.id not in lost]
        self.forgotten += before - len(self.items)

    def truncate(self, item: Item, seconds: float, speed: float) -> Item:
        """Keep the words of its first `seconds`. The model gives no times, so every byte is taken to last as long."""
        whole, length = item.text + item.unheard, item.seconds or 0
        content, finished = whole.encode(), item.status == "completed"
        rate = len(content) / length if finished and length else BYTES_A_SECOND * speed
        heard = content[: round(min(seconds, length) * rate)].decode(errors="ignore")
        if heard != whole and not whole[len(heard)].isspace():
            heard = heard[:-100] + _PART_OF_A_WORD.sub("", heard[-100:])
        self.update(item.id, text=heard, unheard=whole[len(heard) :])
        return replace(item, text=heard, unheard=whole[len(heard) :])


def without_oldest(items: Sequence[Item]) -> list[Item] | None:
    """Less the older half of the turns, or None if there is only one. System items stay.

    So much goes at once because each loss changes the prompt's start, which must then be read anew.
    """
    turns = [index for index, item in enumerate(items) if item.role == "user" and item.text]
    if len(turns) < 2:
        return None
    first = turns[len(turns) // 2]
    return [item for index, item in enumerate(items) if index >= first or item.role == "system"]


def as_messages(system: dict[str, str], items: Sequence[Item]) -> list[dict[str, Any]]:
    """In the order that every template takes: roles alternate, and a call stands only with its result after it."""
    results = {item.call_id: item.text for item in items if item.role == "tool"}
    messages: list[dict[str, Any]] = [dict(system)]
    for item in items:
        if item.role == "call" and item.call_id in results:
            call = {"id": item.call_id, "type": "function", "function": {"name": item.name, "arguments": item.text}}
            said = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
            messages.append({"role": "assistant", "content": said, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": results[item.call_id]})
        elif item.role in ("system", "user", "assistant") and item.text.strip():
            text = item.text + "…" * bool(item.unheard)
            if item.role == "system":
                messages[0]["content"] += f"\n\n{text}"
            elif messages[-1]["role"] == item.role:
                messages[-1]["content"] += f"\n{text}"
            else:
                messages.append({"role": item.role, "content": text})
    return messages
