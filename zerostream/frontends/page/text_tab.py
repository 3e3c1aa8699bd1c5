"""The text tab."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import gradio as gr

from zerostream.core.errors import RequestError
from zerostream.frontends.page.tab import Fields, Tab, examples
from zerostream.workloads.text import Text
from zerostream.workloads.text.engine import TextChunk
from zerostream.workloads.text.workload import DEFAULT_MAX_TOKENS

EXAMPLES = {
    "Explain": "Explain how rainbows form.",
    "Story": "Write a short story about a robot who learns to paint.",
    "Code": "Write a Python function that checks whether a word is a palindrome.",
}


class TextTab(Tab):
    title, verb, script = "Text", "Generate", "chat.js"
    output_html = '<div class="zs-reply" data-empty="The reply appears here as it is made."></div>'
    workload: Text

    def form(self) -> Fields:
        config = self.workload.config
        hint = "Ask something. Each prompt goes on with the conversation."
        prompt = gr.Textbox(label="Prompt", lines=3, max_lines=8, placeholder=hint)
        examples({label: [example] for label, example in EXAMPLES.items()}, [prompt])
        with gr.Accordion("Sampling and length", open=False):
            sampling = self.sampling_fields(config.sampling)
            most = config.capacity // 2
            tokens = gr.Slider(1, most, min(most, DEFAULT_MAX_TOKENS), step=1, label="Token limit")
        with gr.Accordion("Instructions", open=False):
            system = gr.Textbox(label="System message", lines=2, placeholder="Answer in one sentence.")
            think = gr.Checkbox(label="Think before answering", visible=self.workload.chat.thinks)
        return {"prompt": prompt, **sampling, "max_tokens": tokens, "system": system, "think": think}

    def form_values(self, fields: Fields, values: Mapping[Any, Any]) -> dict[str, Any]:
        """The conversation so far comes from the browser, and the workload checks it as it does any caller's."""
        given, state = super().form_values(fields, values), values.get("state")
        messages = state.get("messages") if isinstance(state, dict) else []
        if isinstance(state, dict) and state.get("again"):
            given["prompt"] = state.get("prompt")
        if not str(given["prompt"] or "").strip():  # the workload would take the messages alone
            raise RequestError("The prompt is empty.")
        if (system := given.pop("system", None) or "").strip() and isinstance(messages, list):
            messages = [{"role": "system", "content": system}, *messages]
        return {**given, "messages": messages} if messages else given

    def payload(self, chunks: Sequence[TextChunk]) -> dict[str, Any]:
        return {"text": self.workload.join(chunks)}

    def show(self, output: str) -> str:
        return f'<div class="zs-reply">{escape(output)}</div>'
