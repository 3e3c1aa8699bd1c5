"""The Results tab: recorded and saved reports. It never touches the GPU."""

from __future__ import annotations

from typing import Any

import gradio as gr

from zerostream.compare import report
from zerostream.compare.recorded import recorded
from zerostream.frontends.page.gpu_call import checking
from zerostream.frontends.page.study_panels import downloads
from zerostream.frontends.page.views import report_html


def build() -> None:
    reports = recorded()

    def show_recorded(name: str | None) -> tuple[Any, ...]:
        if name not in reports:
            return "", *downloads(None)
        return report_html(reports[name], "Recorded, not live", unfold=True), *downloads(reports[name])

    def show_saved(path: str) -> tuple[Any, ...]:
        with checking():
            saved = report.load(path)
        return None, report_html(saved, "From a file, not live"), *downloads(saved)

    first = next(iter(reports), None)
    with gr.Row(equal_height=True):
        info = "Measured earlier. Looking at them costs no GPU quota."
        choice = gr.Radio(list(reports), value=first, label="Recorded results", info=info, scale=4)
        upload = gr.UploadButton("Open a saved report", file_types=[".json"], scale=1)
    shown = gr.HTML(
        report_html(reports[first], "Recorded, not live", unfold=True) if first else "",
        apply_default_css=False,
        elem_id="results",
    )
    with gr.Row():
        buttons = downloads(reports[first] if first else None)
    choice.input(show_recorded, choice, [shown, *buttons], api_visibility="private")
    upload.upload(show_saved, upload, [choice, shown, *buttons], api_visibility="private")
