"""The transcription tab."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from zerostream.core.requests import Request
from zerostream.frontends.page.speech_api import recording
from zerostream.frontends.page.tab import Fields, Tab, examples
from zerostream.workloads.transcription import Transcription
from zerostream.workloads.transcription.parameters import MAX_HOURS
from zerostream.workloads.transcription.transcript import TranscriptChunk

EXAMPLE = Path(__file__).parents[3] / "examples" / "austen.wav"
"""A checkout and a Space have it, and an installed package does not."""
EXAMPLE_WORDS = (
    "And Mr. John Dashwood had then leisure to consider how much there might be prudently in his power to do for them."
)


class TranscriptionTab(Tab):
    title, verb, script, stylesheet = "Transcription", "Transcribe", "transcription.js", "transcription.css"
    output_html = '<div class="zs-reply zs-transcript" data-empty="The words appear here, with their times."></div>'
    workload: Transcription

    def form(self) -> Fields:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        file = gr.Audio(
            sources=["upload", "microphone"],
            type="filepath",
            buttons=["download"],
            label=f"Recording, up to {MAX_HOURS} hours",
            elem_id="transcription-file",
        )
        about = "Optional. With them, the receipt and Compare give a word error rate."
        said = gr.Textbox(label="True words", lines=2, info=about, elem_classes="zs-transient", render=False)
        examples({"A line of Jane Austen": [str(EXAMPLE), EXAMPLE_WORDS]} if EXAMPLE.exists() else {}, [file, said])
        vocabulary = self.workload.vocabulary
        known = sorted((LANGUAGES[code].title(), code) for code in vocabulary.languages)
        language = gr.Dropdown(
            [("Auto", "auto"), *known], value=vocabulary.default_language or "auto", label="Language"
        )
        said.render()
        file.clear(None, None, said, js="() => ''", api_visibility="private")
        with gr.Accordion("Prompt and sampling", open=False):
            prompt = gr.Textbox(label="Whisper's prompt", info="Names and spellings to expect.")
            temperature = gr.Slider(0, 1, 0, step=0.05, label="Temperature", info="0 is greedy")
            rest = {"prompt": prompt, "temperature": temperature, "seed": self.seed_field()}
        return {"file": file, "language": language, "reference_text": said, **rest}

    def request(self, values: dict[str, Any]) -> Request:
        return super().request({**values, "file": recording(values["file"])})

    def payload(self, chunks: Sequence[TranscriptChunk]) -> dict[str, Any]:
        return {
            "text": self.workload.join(chunks),
            "segments": [asdict(each.segment) for each in chunks if each.segment],
        }

    def page_payload(self, chunks: Sequence[TranscriptChunk]) -> dict[str, Any]:
        segments = [chunk.segment for chunk in chunks if chunk.segment]
        return {"segments": [{**asdict(each), "cue": each.written("srt")} for each in segments]}

    def show(self, output: str) -> str:
        return f'<div class="zs-reply">{escape(output)}</div>'
