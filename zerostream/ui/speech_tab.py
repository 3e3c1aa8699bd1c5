"""The speech tab."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import gradio as gr

from zerostream.speech import Speech
from zerostream.speech.audio import AudioChunk
from zerostream.speech.config import SAMPLE_RATE
from zerostream.speech.request import MAX_CHARACTERS, SAMPLING
from zerostream.ui.tab import Fields, Tab
from zerostream.workload import Request

EXAMPLES = {
    "Greeting": ["Hello! You are hearing this sentence while the rest of it is still being made.", "aiden", "english"],
    "Story": [
        "The lighthouse keeper counted the ships each night. One evening there was one too many, "
        "and it carried no lights at all.",
        "ryan",
        "english",
    ],
    "中文": ["今天天气很好，我们一起去公园散步吧。", "vivian", "chinese"],
    "日本語": ["おはようございます。今日も一日がんばりましょう。", "ono_anna", "japanese"],
    "Français": ["Bonjour à tous, le train pour Lyon partira dans cinq minutes.", "serena", "french"],
}


class SpeechTab(Tab):
    title, verb, script, file_suffix = "Speech", "Speak", "audio.js", ".wav"
    output_html = """
        <canvas class="zs-wave" aria-label="Waveform"></canvas>
        <div class="zs-controls">
          <button class="zs-play" disabled>Play</button>
          <span class="zs-clock">0.0 / 0.0 s</span>
          <a class="zs-download" download="speech.wav" hidden>Download WAV</a>
        </div>"""
    workload: Speech

    def form(self) -> Fields:
        config = self.workload.config
        text = gr.Textbox(label="Text", lines=4, placeholder=f"What to say, in up to {MAX_CHARACTERS:,} characters")
        with gr.Row():
            speaker = gr.Dropdown(_titled(config.speakers), value=self.workload.default_speaker, label="Speaker")
            language = gr.Dropdown(_titled(["auto", *config.languages]), value="auto", label="Language")
        instruct = gr.Textbox(label="Instruction", placeholder="Whisper it, slowly", visible=config.takes_instructions)
        examples = {label: row for label, row in EXAMPLES.items() if row[1] in config.speakers}
        if examples:
            gr.Examples(
                list(examples.values()),
                [text, speaker, language],
                example_labels=list(examples),
                cache_examples=False,
                api_visibility="private",
            )
        with gr.Accordion("Sampling and length", open=False):
            sampling = self.sampling_fields(SAMPLING)
            frames = gr.Number(0, label="Frame limit", info="80 ms each; 0 goes by the text's length", precision=0)
        fields: Fields = {"text": text, "speaker": speaker, "language": language, "instruct": instruct}
        return {**fields, **sampling, "max_frames": frames}

    def request(self, values: dict[str, Any]) -> Request:
        return super().request({**values, "max_frames": values["max_frames"] or None})

    def payload(self, chunks: Sequence[AudioChunk]) -> dict[str, Any]:
        return {"pcm": b64encode(b"".join(chunk.pcm() for chunk in chunks)).decode(), "sample_rate": SAMPLE_RATE}

    def show(self, output: bytes) -> str:
        return f'<audio controls src="data:audio/wav;base64,{b64encode(output).decode()}"></audio>'


def _titled(names: Any) -> list[tuple[str, str]]:
    return [(name.replace("_", " ").title(), name) for name in names]
