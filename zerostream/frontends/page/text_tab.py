"""The text tab."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

import gradio as gr

from zerostream.frontends.page.tab import Fields, Tab
from zerostream.workloads.text import Text
from zerostream.workloads.text.engine import TextChunk
from zerostream.workloads.text.workload import DEFAULT_MAX_TOKENS

EXAMPLES = {
    "Explain": "Explain how rainbows form.",
    "Story": "Write a short story about a robot who learns to paint.",
    "Code": "Write a Python function that checks whether a word is a palindrome.",
}


class TextTab(Tab):
    title, verb, script = "Text", "Generate", "text.js"
    output_html = '<div class="zs-reply" data-empty="The reply appears here as it is made."></div>'
    workload: Text

    def form(self) -> Fields:
        config = self.workload.config
        prompt = gr.Textbox(label="Prompt", lines=4, placeholder="Ask something")
        rows = [[example] for example in EXAMPLES.values()]
        gr.Examples(rows, [prompt], example_labels=list(EXAMPLES), cache_examples=False, api_visibility="private")
        with gr.Accordion("Sampling and length", open=False):
            sampling = self.sampling_fields(config.sampling)
            most = config.capacity // 2
            tokens = gr.Slider(1, most, min(most, DEFAULT_MAX_TOKENS), step=1, label="Token limit")
        return {"prompt": prompt, **sampling, "max_tokens": tokens}

    def payload(self, chunks: Sequence[TextChunk]) -> dict[str, Any]:
        return {"text": self.workload.join(chunks)}

    def show(self, output: str) -> str:
        return f'<div class="zs-reply">{escape(output)}</div>'
