"""The transcription tab."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr

from zerostream.core.errors import ZerostreamError
from zerostream.core.requests import Request, checked_count
from zerostream.frontends.page.speech_api import recording
from zerostream.frontends.page.tab import Fields, Tab, examples
from zerostream.media.audio_files import audio_file
from zerostream.media.decoding_process import decoded_apart
from zerostream.media.recordings import BLOCK_SECONDS, FORMATS, Losses, Recording
from zerostream.workloads.speech.config import SAMPLE_RATE
from zerostream.workloads.transcription import Transcription
from zerostream.workloads.transcription.parameters import MAX_HOURS, upload_limit
from zerostream.workloads.transcription.transcript import TranscriptChunk

EXAMPLE = Path(__file__).parents[3] / "examples" / "austen.wav"
"""A checkout and a Space have it, and an installed package does not."""
EXAMPLE_WORDS = (
    "And Mr. John Dashwood had then leisure to consider how much there might be prudently in his power to do for them."
)
QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
CHOSEN = "(file, track) => void dispatchEvent(new CustomEvent('zs-recording', { detail: { url: file?.url, track } }))"
CONVERTED = "(url) => void dispatchEvent(new CustomEvent('zs-playable', { detail: url }))"


def playable(file: str | None, track: int | None) -> str:
    """The address of an MP3 of the track, for a browser that cannot play the recording itself. Empty if that fails."""
    try:
        source = Recording.open(path := recording(file), checked_count(track or 1, "The track"))
        if not (copy := path.parent / "playable" / f"{source.track}.mp3").exists():
            copy.parent.mkdir(exist_ok=True)
            with closing(decoded_apart(source, SAMPLE_RATE, Losses())) as blocks, audio_file(copy) as add:
                for block in islice(blocks, 2 * MAX_HOURS * 3600 // BLOCK_SECONDS):
                    add((block.clip(-1, 1) * 32767).astype("<i2").tobytes())
    except (ZerostreamError, OSError):
        return ""
    return f"gradio_api/file={quote(str(copy))}"


class TranscriptionTab(Tab):
    title, verb, script, stylesheet = "Transcription", "Transcribe", "transcription.js", "transcription.css"
    output_html = '<div class="zs-reply zs-transcript" data-empty="The words appear here, with their times."></div>'
    workload: Transcription

    def form(self) -> Fields:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        file = gr.File(label="Recording", height=150, elem_id="transcription-file")
        limits = f"Up to {MAX_HOURS} hours and {upload_limit() / 1e6:,.0f} MB: {FORMATS}."
        gr.HTML(f'<p class="zs-quiet">{limits}</p>', apply_default_css=False, elem_classes="zs-lead")
        with gr.Accordion("Use the microphone", open=False, elem_classes="zs-lead"):
            microphone = gr.Audio(sources=["microphone"], type="filepath", show_label=False, buttons=[], editable=False)
        about = "Optional. With them, the receipt and Compare give a word error rate."
        said = gr.Textbox(label="True words", lines=2, info=about, elem_classes="zs-transient", render=False)
        examples({"A line of Jane Austen": [str(EXAMPLE), EXAMPLE_WORDS]} if EXAMPLE.exists() else {}, [file, said])
        vocabulary = self.workload.vocabulary
        known = sorted((LANGUAGES[code].title(), code) for code in vocabulary.languages)
        language = gr.Dropdown(
            [("Auto", "auto"), *known], value=vocabulary.default_language or "auto", label="Language"
        )
        said.render()
        tasks = [(task.capitalize() + " into English" * (task == "translate"), task) for task in vocabulary.tasks]
        task = gr.Radio(tasks, value=tasks[0][1], label="Task", visible=len(tasks) > 1)
        with gr.Accordion("Track, prompt and sampling", open=False):
            track = gr.Number(1, label="Audio track", precision=0)
            vad = gr.Checkbox(True, label="Hear only speech", info="Turn it off for singing.")
            prompt = gr.Textbox(label="Whisper's prompt", info="Names and spellings to expect.")
            temperature = gr.Slider(0, 1, 0, step=0.05, label="Temperature", info="0 is greedy")
            rest = {"track": track, "vad": vad, "prompt": prompt, "temperature": temperature, "seed": self.seed_field()}

        gr.on([file.clear, microphone.stop_recording], None, None, said, js="() => ''", **QUIET)
        microphone.stop_recording(lambda recorded: recorded, microphone, file, **QUIET)
        gr.on([file.change, track.change], None, [file, track], js=CHOSEN, **QUIET)
        convert, copy = gr.Button(visible="hidden", elem_id="transcription-convert"), gr.Textbox(visible="hidden")
        converted = convert.click(playable, [file, track], copy, concurrency_limit=2, **QUIET)
        converted.then(None, copy, js=CONVERTED, **QUIET)
        return {"file": file, "language": language, "reference_text": said, "task": task, **rest}

    def request(self, values: dict[str, Any]) -> Request:
        return super().request({**values, "file": recording(values["file"]), "word_times": True})

    def payload(self, chunks: Sequence[TranscriptChunk]) -> dict[str, Any]:
        return {
            "text": self.workload.join(chunks),
            "segments": [each.segment.to_json() for each in chunks if each.segment],
        }

    def page_payload(self, chunks: Sequence[TranscriptChunk]) -> dict[str, Any]:
        """The page numbers the cues."""
        segments = [
            {"start": each.start, "text": each.text, "cues": [cue.written("srt", 0)[1:] for cue in each.cues()]}
            for chunk in chunks
            if (each := chunk.segment)
        ]
        return {"segments": segments, "position": max((chunk.position or 0 for chunk in chunks), default=0)}

    def show(self, output: str) -> str:
        return f'<div class="zs-reply">{escape(output)}</div>'
