"""The speech tab."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import gradio as gr

from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.frontends.page import speech_form
from zerostream.frontends.page.files import served_url
from zerostream.frontends.page.gpu_call import Gpu
from zerostream.frontends.page.speech_api import SpeechApi, uploaded
from zerostream.frontends.page.tab import Fields, Presets, Tab
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import CLONE, DESIGN, PRESET, SAMPLE_RATE
from zerostream.workloads.speech.request import SAMPLING
from zerostream.workloads.speech.router import Router


class SpeechTab(Tab):
    title, verb, script, file_suffix, stylesheet = "Speech", "Speak", "audio.js", ".wav", "speech.css"
    output_html = """
        <canvas class="zs-wave" aria-label="Waveform"></canvas>
        <div class="zs-controls">
          <button class="zs-play" disabled>Play</button>
          <span class="zs-clock"></span>
          <a class="zs-download" download="speech.wav" hidden>Download WAV</a>
        </div>"""

    def __init__(self, workload: Workload, presets: Presets, gpu: Gpu) -> None:
        router = Router.of(workload) if isinstance(workload, Speech) else workload
        assert isinstance(router, Router)
        super().__init__(router, presets, gpu)
        self.router = self.picker = router
        self.api = SpeechApi(router)

    def add_endpoints(self) -> None:
        gr.api(self.api.voice, api_name="speech_voice", concurrency_limit=2)
        gr.api(self.api.transcribe, api_name="speech_transcribe", concurrency_limit=2)

    def form(self) -> Fields:
        fields = speech_form.build(self.router)
        with gr.Accordion("Sampling and length", open=False):
            sampling = self.sampling_fields(SAMPLING)
            frames = gr.Number(0, label="Frame limit", info="80 ms each; 0 goes by the text's length", precision=0)
            streamed = gr.Checkbox(label="Feed the words a token a frame", info="Off, they all go in first.")
        return {**fields, **sampling, "max_frames": frames, "stream_text": streamed}

    def request(self, values: dict[str, Any]) -> Request:
        """Hidden inputs keep their values, so only those that the chosen model shows are passed on."""
        speech, values = self.router.choose(values["model"], PRESET), dict(values)
        config, saved = speech.config, values.pop("source") == speech_form.SAVED
        description = values.pop("description")
        if config.mode == DESIGN:
            values["instruct"] = description
        shown = {
            "speaker": config.mode == PRESET,
            "instruct": config.takes_instructions,
            "reference": config.mode == CLONE and not saved,
            "reference_text": config.mode == CLONE and not saved,
            "voice": config.mode == CLONE and saved,
        }
        values |= {name: None for name, visible in shown.items() if not visible}
        if not speech.loaded:
            gr.Info("Loading this model for its first use. That can take a few minutes.")
        values |= {name: uploaded(values.get(name)) for name in ("reference", "voice", "file")}
        values |= {name: (values.get(name) or "").strip() or None for name in ("cast", "say")}
        if values["file"]:
            values["text"] = ""
        return super().request({**values, "max_frames": values["max_frames"] or None})

    def payload(self, chunks: Sequence[AudioChunk]) -> dict[str, Any]:
        pcm, last = b64encode(b"".join(chunk.pcm() for chunk in chunks)).decode(), chunks[-1]
        return {"pcm": pcm, "sample_rate": SAMPLE_RATE, "timing_only": last.seeded, "status": last.status}

    def page_payload(self, chunks: Sequence[AudioChunk]) -> dict[str, Any]:
        """The status says which segment is being made. A listener wants the one that is being heard."""
        return {**self.payload(chunks), "status": None, "words": chunks[-1].words}

    def show(self, output: bytes) -> str:
        return f'<audio controls src="{served_url(output, "speech.wav")}"></audio>'
