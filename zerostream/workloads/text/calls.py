"""How each family of models writes a tool call: as a grammar, and as a reader of replies."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from zerostream.workloads.text.grammar import schema_rule
from zerostream.workloads.text.tools import Tool, ToolCall, name_of

MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
"""Some tokenizers have these as special tokens, which a reply that may call tools must not drop."""


@dataclass(frozen=True)
class CallFormat:
    """`opening`, then the calls with `between` between them, then `closing`. Each is `head`, arguments, `tail`."""

    marker: str
    """What announces a call after some text. Without one, only the start of a reply can be a call."""
    opening: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str | None = ", "
    """None if a reply has room for one call only."""
    closing: str = ""

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        written = (
            self.head.replace("NAME", name) + json.dumps(given, ensure_ascii=False) + self.tail for name, given in calls
        )
        return self.opening + (self.between or "").join(written) + self.closing

    def rules(self, tools: Sequence[Tool], parallel: bool, tokens: Mapping[str, int]) -> str:
        """Lark rules, of which `calls` is the first. `tokens` has the markers that are single tokens."""

        def spelt(text: str) -> str:
            pieces = filter(None, re.split(f"({'|'.join(map(re.escape, MARKERS))})", text))
            return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else json.dumps(piece) for piece in pieces)

        more = f"({spelt(self.between)} call)*" if parallel and self.between else ""
        heads = (f"{spelt(self.head.replace('NAME', name_of(tool)))} arguments{n}" for n, tool in enumerate(tools))
        rules = [
            f"calls: {spelt(self.opening)} call {more} {spelt(self.closing)}",
            f"call: ({' | '.join(heads)}) {spelt(self.tail)}",
        ]
        for number, tool in enumerate(tools):
            schema = {**tool["function"]["parameters"], "type": "object"}
            if "properties" in schema:  # or a model could make up arguments
                schema.setdefault("additionalProperties", False)
            rules.append(f"arguments{number}: {schema_rule(schema)}")
        return "\n".join(rules)


QWEN = CallFormat("<tool_call>", "<tool_call>\n", between="\n</tool_call>\n<tool_call>\n", closing="\n</tool_call>")
LLAMA = CallFormat("", head='{"name": "NAME", "parameters": ', between=None)
MISTRAL = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS][", closing="]")
MISTRAL_SMALL = CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", "NAME[ARGS]", "", "[TOOL_CALLS]")
DESCRIBED = CallFormat("<tool_call>", "<tool_call>[", closing="]</tool_call>")
"""For a template that knows no tools. It is the form that SmolLM2 was trained on."""

_FRAMING = re.compile(r"(?:[\s,;\]]|</?tool_call>|\[TOOL_CALLS\]|\[)*")
_IGNORED = re.compile(r'\s|\[CALL_ID\]\w*|\[C[ALID_]*$|"type"\s*:\s*"function"\s*,')
MAX_HEAD = 400


class CallReader:
    """Splits a reply, as it comes, into text and pieces of calls. What only looked like a call stays text."""

    def __init__(
        self, format: CallFormat, names: Collection[str], parallel: bool, new_id: Callable[[int], str]
    ) -> None:
        self.marker, self.parallel, self.new_id = format.marker, parallel, new_id
        self.done = False
        """It has read the only call that is allowed."""
        forms = ['{"name":"NAME","arguments":{', '{"name":"NAME","parameters":{', '{"name":"NAME"}']
        forms += ["NAME[ARGS]{"] * (format == MISTRAL_SMALL)
        self._heads = {form.replace("NAME", name): name for form in forms for name in names}
        self._held, self._read, self._after_call = "", self._read_head, False
        self._call, self._depth = ToolCall(-1, "", "", ""), 0
        self._wrapped = self._quoted = self._escaped = False
        self._text, self._pieces = "", list[ToolCall]()

    def add(self, text: str, last: bool = False) -> tuple[str, tuple[ToolCall, ...]]:
        self._held, self._text, self._pieces = self._held + text, "", []
        while self._held and not self.done and self._read(last):
            pass
        return self._text, tuple(self._pieces)

    # Each of these consumes some of what is held, and says whether the next can go on at once.

    def _read_text(self, last: bool) -> bool:
        held, marker = self._held, self.marker
        end = held.find(marker) if marker else -1
        if found := end >= 0:
            self._read = self._read_head
        else:
            starts = range(max(0, len(held) - len(marker)), len(held) * (not last))
            end = next((start for start in starts if marker.startswith(held[start:])), len(held))
        self._text, self._held = self._text + held[:end], held[end:]
        return found

    def _read_head(self, last: bool) -> bool:
        held = self._held
        start = _FRAMING.match(held).end()  # type: ignore[union-attr]
        squeezed = _IGNORED.sub("", held[start:])
        if head := next((head for head in self._heads if squeezed.startswith(head)), None):
            index, self._wrapped = self._call.index + 1, head[0] == "{"
            self._call = ToolCall(index, self.new_id(index), self._heads[head], "")
            if head[-1] == "}":
                self._held, self._wrapped = "{}" + held[held.index("}", start) + 1 :], False
            else:
                self._held = held[held.index("{", start + 1) :]
            self._read, self._depth = self._read_arguments, 0
            return True
        undecided = any(each.startswith(squeezed) for each in (*self._heads, '{"type":"function",')) or any(
            marker.lstrip("[").startswith(squeezed) for marker in MARKERS
        )
        if undecided and not last and len(held) < MAX_HEAD:
            return False
        # After a call, or around an empty list of them, the framing means nothing to a reader.
        dropped = self._after_call or (start == len(held) and bool(self.marker) and self.marker in held)
        kept = 0 if dropped else max(start, 1)
        self._text += held[:kept]
        self._held, self._read, self._after_call = held[start if dropped else kept :], self._read_text, False
        return True

    def _read_arguments(self, last: bool) -> bool:
        end = self._scan("")
        piece, self._held = self._held[:end], self._held[end or len(self._held) :]
        self._pieces.append(ToolCall(self._call.index, self._call.id, self._call.name, piece))
        if end is not None:
            self.done, self._after_call = not self.parallel, True
            self._read, self._depth = (self._read_tail, 1) if self._wrapped else (self._read_head, 0)
        return end is not None

    def _read_tail(self, last: bool) -> bool:
        """The rest of the object that holds the arguments. A model may forget its closing brace."""
        end = self._scan("<]")
        self._held = "" if end is None else self._held[end:]
        if end is not None:
            self._read = self._read_head
        return end is not None

    def _scan(self, stops: str) -> int | None:
        """Where the open object ends in what is held, or where one of `stops` comes first."""
        for index, character in enumerate(self._held):
            if self._quoted:
                self._quoted, self._escaped = self._escaped or character != '"', not self._escaped and character == "\\"
            elif character == '"':
                self._quoted = True
            elif character in stops:
                return index
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return None
