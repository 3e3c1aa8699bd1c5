"""Small models whose templates write tool calls as each family's does, and one that follows a script."""

import json
from dataclasses import replace

from tokenizers import AddedToken

from tests.workloads.text.folders import CHATML, byte_level, edit, write_model
from zerostream.workloads.text import Text

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The sky over a city.", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]

_TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>{% endfor %}<|im_start|>"
_EACH = "{% for c in m.tool_calls or [] %}CALL{% endfor %}"
_NAME, _GIVEN = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_ONE = "{% if (m.tool_calls or []) | length > 1 %}{{ raise_exception('One call a turn') }}{% endif %}"
_ID = "{% if c.id | length != 9 %}{{ raise_exception('Nine characters') }}{% endif %}"
_WRITTEN = {
    "qwen": _EACH.replace("CALL", f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_GIVEN}}}\n</tool_call>'),
    "llama": _ONE + _EACH.replace("CALL", f'{{"name": "{_NAME}", "parameters": {_GIVEN}}}'),
    "mistral": "{% if m.tool_calls %}[TOOL_CALLS]["
    + _EACH.replace("CALL", f'{_ID}{{"name": "{_NAME}", "arguments": {_GIVEN}, "id": "{{{{ c.id }}}}"}}')
    + "]{% endif %}",
    "mistral_small": _EACH.replace("CALL", f"{_ID}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_GIVEN}"),
}
TEMPLATES = {
    **{name: "{{ tools | tojson if tools }}" + _TURN.replace("CALLS", calls) for name, calls in _WRITTEN.items()},
    "described": CHATML,
}


def write_family(folder, family):
    tokenizer = byte_level()
    if family == "qwen":
        tokenizer.add_tokens([AddedToken(word, special=False) for word in ("<tool_call>", "</tool_call>")])
    elif "mistral" in family:
        tokenizer.add_tokens(["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES[family]
    edit(write_model(folder, tokenizer) / "config.json", max_position_embeddings=4096)
    return folder


class Scripted(Text):
    """Its random weights are held to Qwen's spelling of `CALLS`, or to the results that it has been given."""

    def check(self, given):
        request = super().check(given)
        if not request.tools:
            return request
        results = [message["content"] for message in given.messages if message["role"] == "tool"]
        calls = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in CALLS)
        tagged = (f"<[{self.chat.markers['<tool_call>']}]> {json.dumps(f' {call} ')}" for call in calls)
        script = " ".join(f"{each} <[{self.chat.markers['</tool_call>']}]>" for each in tagged)
        return replace(
            request, path="batched", grammar=f"start: {json.dumps(', '.join(results)) if results else script}"
        )
